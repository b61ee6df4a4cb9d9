//! What nodes have said about their datasets, and what to ask next. One question is open at a time.

use zwerm_core::cluster::{Duration, JobId, NodeName};
use zwerm_proto::console::Said;
use zwerm_proto::data::{Answer, Query};

use super::Desk;
use crate::orders::Operation;
use crate::stream;
use crate::ui::model::{Model, Tab};
use crate::ui::update::Part;

/// Changes made without a job show after this long.
const FRESH: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(3);
const MAX_KEPT: usize = 64;

type Question = (NodeName, Query);

#[derive(Default)]
pub struct Answers {
    /// Oldest first.
    kept: Vec<Kept>,
    open: Option<Open>,
    /// The jobs that had ended on the node when its answers were last outdated.
    ended: Vec<JobId>,
}

struct Kept {
    question: Question,
    result: Result<Answer, String>,
    until: Option<Duration>,
}

struct Open {
    question: Question,
    /// So far.
    answer: Answer,
    waits_for: Option<String>,
}

pub enum Known<'a> {
    Answer(&'a Answer),
    Failed(&'a str),
    /// With what the node waits for, if it is slow.
    NotYet(Option<&'a str>),
}

impl Answers {
    /// They stay on screen until new ones have come.
    pub fn outdate(&mut self) {
        self.kept.iter_mut().for_each(|kept| kept.until = None);
        self.open = None;
    }

    fn find(&self, question: &Question) -> Option<&Kept> {
        self.kept.iter().find(|kept| kept.question == *question)
    }
}

impl Desk {
    pub fn known(&self, query: Option<Query>) -> Known<'_> {
        let Some(question) = self.node.clone().zip(query) else {
            return Known::NotYet(None);
        };
        let open = self
            .answers
            .open
            .iter()
            .find(|open| open.question == question);
        match (
            open.and_then(|open| open.waits_for.as_deref()),
            self.answers.find(&question),
        ) {
            (
                None,
                Some(Kept {
                    result: Ok(answer), ..
                }),
            ) => Known::Answer(answer),
            (
                None,
                Some(Kept {
                    result: Err(cause), ..
                }),
            ) => Known::Failed(cause),
            (waits_for, _) => Known::NotYet(waits_for),
        }
    }

    fn wanted(&self, now: Duration) -> Option<Question> {
        let queries = [
            Some(Query::Datasets),
            self.info_query(),
            self.preview_query(),
        ];
        let mut questions = queries
            .into_iter()
            .filter_map(|query| self.node.clone().zip(query));
        let is_due = |question: &Question| {
            self.answers.find(question).and_then(|kept| kept.until) < Some(now)
        };
        self.form
            .question
            .clone()
            .or_else(|| questions.find(is_due))
    }
}

/// It takes the place of any question that is open.
pub fn next_question(model: &mut Model) -> Option<stream::Question> {
    let cluster_state = model
        .live_cluster_state()
        .ok()
        .filter(|_| model.tab == Tab::Jobs)?;
    let jobs = cluster_state.node(model.desk.node.as_ref()?)?.jobs.iter();
    let ended = jobs
        .filter(|job| job.state.has_ended())
        .map(|job| job.id.clone())
        .collect();
    let answers = &mut model.desk.answers;
    if answers.ended != ended {
        answers.outdate();
        answers.ended = ended;
    }
    let question = model.desk.wanted(model.now)?;
    if model
        .desk
        .answers
        .open
        .as_ref()
        .is_some_and(|open| open.question == question)
    {
        return None;
    }
    let (cluster_state, operation) = (
        model.cluster_state.as_ref()?,
        Operation::Ask(question.1.clone(), vec![question.0.clone()]),
    );
    let answer = Answer::Text {
        text: String::new(),
    };
    model.desk.answers.open = Some(Open {
        question,
        answer,
        waits_for: None,
    });
    match operation.orders(cluster_state, model.reach) {
        Ok(mut orders) => orders
            .pop()
            .map(|order| stream::Question::order(cluster_state, order)),
        Err(failure) => {
            hear(model, Err(failure));
            None
        }
    }
}

pub fn hear(model: &mut Model, part: Part) {
    let Desk { answers, form, .. } = &mut model.desk;
    let Some(open) = &mut answers.open else {
        return;
    };
    let (result, life) = match part {
        Ok(Some(said)) => return open.take(said),
        Ok(None) => (Ok(open.answer.clone()), FRESH),
        Err(failure) => (Err(failure.message), RETRY),
    };
    let (question, until) = (open.question.clone(), Some(model.now + life));
    answers.open = None;
    if form.question.take_if(|asked| *asked == question).is_some() {
        return form.hear(result);
    }
    answers.kept.retain(|kept| kept.question != question);
    answers
        .kept
        .drain(..answers.kept.len().saturating_sub(MAX_KEPT));
    answers.kept.push(Kept {
        question,
        result,
        until,
    });
    super::select(model, 0);
}

impl Open {
    fn take(&mut self, said: Said) {
        match said {
            Said::Waiting { text } => self.waits_for = Some(text),
            Said::Data { answer } => match (&mut self.answer, *answer) {
                (Answer::Text { text }, Answer::Text { text: more }) => *text += &more,
                (earlier, answer) => *earlier = answer,
            },
            _ => {}
        }
    }
}
