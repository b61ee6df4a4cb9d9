//! Endpoints in the style of OpenAI's API: listening, and who may ask.

mod budget;
mod completion;
mod logprobs;
mod refusal;
mod request;

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{Level, ModelName};
use zwerm_core::serving::Endpoint;
use zwerm_proto::command::CommandResult;
use zwerm_proto::serving::Listen;
use zwerm_proto::{Failure, FailureKind};

use self::budget::Budget;
use self::refusal::Refusal;
use self::request::Api;
use super::Serving;
use crate::node::http;
use crate::node::local_users::{Ends, LocalUsers};

const MAX_ENDPOINTS: usize = 16;
/// To all of a node's endpoints together.
const MAX_CONNECTIONS: usize = 1_024;

pub struct Endpoints {
    open: Mutex<BTreeMap<ModelName, Open>>,
    connections: Arc<Semaphore>,
    budget: Budget,
    users: LocalUsers,
}

struct Open {
    listen: Listen,
    task: Result<AbortOnDropHandle<()>, String>,
}

#[derive(Clone)]
struct Site {
    serving: Arc<Serving>,
    model: ModelName,
    address: String,
    created: i64,
}

impl Endpoints {
    pub fn new(users: LocalUsers) -> Self {
        Self {
            open: Mutex::default(),
            connections: Semaphore::new(MAX_CONNECTIONS).into(),
            budget: Budget::default(),
            users,
        }
    }

    pub fn has(&self, model: &ModelName) -> bool {
        self.open.lock().contains_key(model)
    }

    pub fn to_resume(&self) -> Vec<Listen> {
        self.open
            .lock()
            .values()
            .map(|open| open.listen.clone())
            .collect()
    }

    pub fn status(&self) -> Vec<Endpoint> {
        let show = |Open { listen, task }: &Open| Endpoint {
            model: listen.model.clone(),
            address: listen.address.clone(),
            needs_key: listen.key.is_some(),
            trouble: task.as_ref().err().cloned(),
        };
        self.open.lock().values().map(show).collect()
    }
}

impl Serving {
    /// Given again for the same address, it changes who may ask.
    pub(super) fn listen(self: &Arc<Self>, mut listen: Listen) -> CommandResult {
        let (node, model) = (&self.cluster.node.name, listen.model.clone());
        let address = check(&listen)?;
        {
            let endpoints = &mut *self.endpoints.open.lock();
            let is_it =
                |open: &&mut Open| open.task.is_ok() && open.listen.address == address.to_string();
            if let Some(open) = endpoints.get_mut(&model).filter(is_it) {
                open.listen.key = listen.key;
                open.listen.all_users = listen.all_users;
                return Ok(format!("http://{address}/v1"));
            } else if endpoints.len() >= MAX_ENDPOINTS && !endpoints.contains_key(&model) {
                return Err(FailureKind::Failed.because(format!(
                    "{node} has {MAX_ENDPOINTS} endpoints, the most it takes"
                )));
            }
        }
        let bind = || {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            std::io::Result::Ok((
                listener.local_addr()?,
                tokio::net::TcpListener::from_std(listener)?,
            ))
        };
        let cannot = |error| {
            FailureKind::Failed.because(format!("{node} cannot listen on {address}: {error}"))
        };
        let (address, listener) = bind().map_err(cannot)?;
        let (serving, created) = (self.clone(), jiff::Timestamp::now().as_second());
        let routes = routes(Site {
            serving,
            model: model.clone(),
            address: address.to_string(),
            created,
        });
        let slots = self.endpoints.connections.clone();
        listen.address = address.to_string();
        {
            // Locked first, so that no request finds the endpoint missing.
            let endpoints = &mut *self.endpoints.open.lock();
            let task = tokio::spawn(http::serve(listener, routes, slots));
            let task = Ok(AbortOnDropHandle::new(task));
            endpoints.insert(model.clone(), Open { listen, task });
        }
        self.warm_head(&model);
        Ok(format!("http://{address}/v1"))
    }

    /// One that cannot listen now is remembered, and shown.
    pub(super) fn listen_again(self: &Arc<Self>, listen: Listen) {
        if let Err(Failure { message, .. }) = self.listen(listen.clone()) {
            (self.cluster.events).log(Level::Error, "endpoint_failed", &message);
            let (model, task) = (listen.model.clone(), Err(message));
            self.endpoints
                .open
                .lock()
                .insert(model, Open { listen, task });
        }
    }

    pub(super) fn unlisten(&self, model: &ModelName) -> CommandResult {
        let node = &self.cluster.node.name;
        match self.endpoints.open.lock().remove(model) {
            Some(open) => Ok(format!(
                "{node} no longer listens on {}",
                open.listen.address
            )),
            None => Err(FailureKind::Failed.because(format!("{node} has no endpoint for {model}"))),
        }
    }
}

fn check(listen: &Listen) -> Result<SocketAddr, Failure> {
    let given = &listen.address;
    let address = given
        .replace("localhost:", "127.0.0.1:")
        .parse::<SocketAddr>();
    let address = address.map_err(|_| {
        FailureKind::Usage.because(format!(
            "\"{given}\" is not an IP address and a port, such as 127.0.0.1:8000"
        ))
    })?;
    match &listen.key {
        None if !address.ip().is_loopback() => Err(FailureKind::Usage
            .because(format!(
                "anyone who can reach {address} could use the model"
            ))
            .hint("give --api-key-file, or listen on 127.0.0.1")),
        Some(key) if key.is_empty() => Err(FailureKind::Usage.because("the API key is empty")),
        _ => Ok(address),
    }
}

fn routes(site: Site) -> Router {
    let card = |site: &Site| json!({ "id": site.model, "object": "model", "created": site.created, "owned_by": "zwerm" });
    let list = async move |State(site): State<Site>| {
        document(&json!({ "object": "list", "data": [card(&site)] }))
    };
    let one = async move |State(site): State<Site>, Path(name): Path<String>| {
        site.check_model(&name).map(|()| document(&card(&site)))
    };
    let complete =
        |api| async move |State(site): State<Site>, body| completion::answer(site, api, body).await;
    let lost = async || {
        Refusal::new(
            StatusCode::NOT_FOUND,
            "there are /v1/models, /v1/completions and /v1/chat/completions",
        )
    };
    Router::new()
        .route("/v1/models", get(list))
        .route("/v1/models/{*name}", get(one))
        .route("/v1/completions", post(complete(Api::Text)))
        .route("/v1/chat/completions", post(complete(Api::Chat)))
        .fallback(lost)
        .layer(middleware::from_fn_with_state(site.clone(), guard))
        .with_state(site)
}

/// Who may ask is looked up each time, since a connection may outlast a change of that.
async fn guard(
    State(site): State<Site>,
    Extension(connection): Extension<Ends>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let Listen { key, all_users, .. } = site.listen()?;
    let headers = request.headers();
    let Some(key) = key else {
        let forbidden = |cause: &str| {
            let text = format!("this endpoint has no API key, and {cause}");
            Refusal::new(StatusCode::FORBIDDEN, text)
        };
        http::check_not_from_web(headers).map_err(forbidden)?;
        if !all_users {
            let admitted = site.serving.endpoints.users.admit(connection).await;
            admitted.map_err(|cause| forbidden(&cause))?;
        }
        return Ok(next.run(request).await);
    };
    let shown = headers
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '))
        .filter(|(kind, _)| kind.eq_ignore_ascii_case("bearer"));
    let shown = shown.map_or("", |(_, key)| key.trim());
    match key.as_bytes().ct_eq(shown.as_bytes()).into() {
        true => Ok(next.run(request).await),
        false => Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            "the API key is missing or wrong",
        )),
    }
}

fn document(value: &impl Serialize) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], to_json(value)).into_response()
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every map in a response has strings as its keys")
}

impl Site {
    /// Fails if the endpoint has been closed, or has moved to another address.
    fn listen(&self) -> Result<Listen, Refusal> {
        match self.serving.endpoints.open.lock().get(&self.model) {
            Some(open) if open.listen.address == self.address => Ok(open.listen.clone()),
            _ => Err(Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "this endpoint was closed",
            )),
        }
    }

    fn check_model(&self, name: &str) -> Result<(), Refusal> {
        let other = || {
            Refusal::new(
                StatusCode::NOT_FOUND,
                format!("this endpoint serves only the model {}", self.model),
            )
        };
        (name == self.model.as_str())
            .then_some(())
            .ok_or_else(other)
    }
}
