//! The agent's services. Each is a folder that implements [`framework::Service`], and imports no
//! other service.

mod averaging;
pub mod framework;
mod inspection;
mod jobs;
mod nodes;
mod serving;
mod sharing;
mod stores;
pub mod tasks;
mod training;

use self::framework::{Context, Services};

/// Starts every service. A service that needs another is given it here, as a trait of
/// [`framework::handles`].
///
/// A request goes to the first service in the list that takes it. Sharing comes before averaging,
/// since it takes only the requests about its own members, and averaging answers the rest.
pub fn start(context: &Context) -> anyhow::Result<Services> {
    let averaging = averaging::start(context)?;
    let training = training::start(context, averaging.clone())?;
    Ok(Services::new(
        context,
        vec![
            sharing::start(context, averaging.clone(), training.clone()),
            averaging.clone(),
            jobs::start(context, averaging)?,
            training,
            serving::start(context)?,
            stores::start(context)?,
            tasks::start(context)?,
            inspection::start(context),
            nodes::start(context),
        ],
    ))
}
