//! Tests of the Training view, and of its summary in the Overview.

use crate::ui::testing::{app_of, press, screen, training_cluster};

#[test]
fn a_run_that_trains_is_plotted_with_its_joiner() {
    for (name, keys) in [("training_overview", "1"), ("training", "5")] {
        let mut app = app_of(training_cluster(), "n3 is down");
        press(&mut app, keys);
        insta::assert_snapshot!(name, screen(&mut app, 80, 24));
        app.shared.theme.unicode = false;
        for (width, height) in (0..40).flat_map(|width| (0..18).map(move |h| (width, h))) {
            assert!(screen(&mut app, width, height).is_ascii());
        }
    }
}
