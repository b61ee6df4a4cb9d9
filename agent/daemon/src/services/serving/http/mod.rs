//! HTTP endpoints in the style of OpenAI's API: their ports, their routes, and who may use them.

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
    open: Mutex<BTreeMap<ModelName, OpenEndpoint>>,
    connections: Arc<Semaphore>,
    budget: Budget,
    users: LocalUsers,
}

struct OpenEndpoint {
    listen: Listen,
    /// The task that serves it, or why it cannot listen.
    task: Result<AbortOnDropHandle<()>, String>,
}

/// What each request's handler is given.
#[derive(Clone)]
struct EndpointState {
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
        let show = |OpenEndpoint { listen, task }: &OpenEndpoint| Endpoint {
            model: listen.model.clone(),
            address: listen.address.clone(),
            needs_key: listen.key.is_some(),
            trouble: task.as_ref().err().cloned(),
        };
        self.open.lock().values().map(show).collect()
    }
}

impl Serving {
    /// Opens the model's endpoint, and returns its URL. For an address that it has already, it only
    /// changes who may use it.
    pub(super) fn listen(self: &Arc<Self>, mut listen: Listen) -> CommandResult {
        let node = &self.cluster.node.name;
        let model = listen.model.clone();
        let address = check_listen(&listen)?;
        {
            let endpoints = &mut *self.endpoints.open.lock();
            let is_same_address = |open: &&mut OpenEndpoint| {
                open.task.is_ok() && open.listen.address == address.to_string()
            };
            if let Some(open) = endpoints.get_mut(&model).filter(is_same_address) {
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
        let serving = self.clone();
        let created = jiff::Timestamp::now().as_second();
        let routes = routes(EndpointState {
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
            endpoints.insert(model.clone(), OpenEndpoint { listen, task });
        }
        self.warm_head(&model);
        Ok(format!("http://{address}/v1"))
    }

    /// Reopens a saved endpoint. One that cannot listen now is remembered, and shown with its
    /// error.
    pub(super) fn listen_again(self: &Arc<Self>, listen: Listen) {
        if let Err(Failure { message, .. }) = self.listen(listen.clone()) {
            (self.cluster.events).log(Level::Error, "endpoint_failed", &message);
            let model = listen.model.clone();
            let task = Err(message);
            self.endpoints
                .open
                .lock()
                .insert(model, OpenEndpoint { listen, task });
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

/// Parses the address, and refuses one that other machines could use without a key.
fn check_listen(listen: &Listen) -> Result<SocketAddr, Failure> {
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

fn routes(endpoint: EndpointState) -> Router {
    let model_object = |endpoint: &EndpointState| json!({ "id": endpoint.model, "object": "model", "created": endpoint.created, "owned_by": "zwerm" });
    let list = async move |State(endpoint): State<EndpointState>| {
        document(&json!({ "object": "list", "data": [model_object(&endpoint)] }))
    };
    let one = async move |State(endpoint): State<EndpointState>, Path(name): Path<String>| {
        endpoint
            .check_model(&name)
            .map(|()| document(&model_object(&endpoint)))
    };
    let complete = |api| {
        async move |State(endpoint): State<EndpointState>, body| {
            completion::answer(endpoint, api, body).await
        }
    };
    let not_found = async || {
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
        .fallback(not_found)
        .layer(middleware::from_fn_with_state(endpoint.clone(), authorize))
        .with_state(endpoint)
}

/// Checks the API key or, with none, the local user. The settings are read for each request, since
/// a connection may outlast a change of them.
async fn authorize(
    State(endpoint): State<EndpointState>,
    Extension(connection): Extension<Ends>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let Listen { key, all_users, .. } = endpoint.listen()?;
    let headers = request.headers();
    let Some(key) = key else {
        let forbidden = |cause: &str| {
            let text = format!("this endpoint has no API key, and {cause}");
            Refusal::new(StatusCode::FORBIDDEN, text)
        };
        http::check_not_from_web(headers).map_err(forbidden)?;
        if !all_users {
            let admitted = endpoint.serving.endpoints.users.admit(connection).await;
            admitted.map_err(|cause| forbidden(&cause))?;
        }
        return Ok(next.run(request).await);
    };
    let given_key = headers
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '))
        .filter(|(kind, _)| kind.eq_ignore_ascii_case("bearer"));
    let given_key = given_key.map_or("", |(_, key)| key.trim());
    match key.as_bytes().ct_eq(given_key.as_bytes()).into() {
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

impl EndpointState {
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
        if name == self.model.as_str() {
            return Ok(());
        }
        Err(Refusal::new(
            StatusCode::NOT_FOUND,
            format!("this endpoint serves only the model {}", self.model),
        ))
    }
}
