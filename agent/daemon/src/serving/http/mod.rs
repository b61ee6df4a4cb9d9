//! Endpoints in the style of OpenAI's API: listening, and who may ask.

mod answering;
mod asking;

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{Level, ModelName};
use zwerm_core::serving::Endpoint;
use zwerm_proto::command::CommandResult;
use zwerm_proto::serving::Listen;
use zwerm_proto::{Failure, FailureKind};

use self::answering::{Refusal, document};
use self::asking::Api;
use super::Serving;

const MAX_BODY: usize = 8 << 20;
const MAX_ENDPOINTS: usize = 16;

#[derive(Default)]
pub struct Endpoints(Mutex<BTreeMap<ModelName, Open>>);

struct Open {
    listen: Listen,
    task: Result<AbortOnDropHandle<()>, String>,
}

#[derive(Clone)]
struct Site {
    serving: Arc<Serving>,
    model: ModelName,
    created: i64,
}

impl Endpoints {
    pub fn has(&self, model: &ModelName) -> bool {
        self.0.lock().contains_key(model)
    }

    pub fn to_resume(&self) -> Vec<Listen> {
        self.0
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
        self.0.lock().values().map(show).collect()
    }
}

impl Serving {
    /// Given again for the same address, it changes the key.
    pub(super) fn listen(self: &Arc<Self>, mut listen: Listen) -> CommandResult {
        let (node, model) = (&self.cluster.node.name, listen.model.clone());
        let address = check(&listen)?;
        {
            let endpoints = &mut *self.endpoints.0.lock();
            let is_it =
                |open: &&mut Open| open.task.is_ok() && open.listen.address == address.to_string();
            if let Some(open) = endpoints.get_mut(&model).filter(is_it) {
                open.listen.key = listen.key;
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
            created,
        });
        let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
        let task = tokio::spawn(async move { _ = axum::serve(listener, routes).await });
        listen.address = address.to_string();
        let task = Ok(AbortOnDropHandle::new(task));
        self.endpoints
            .0
            .lock()
            .insert(model.clone(), Open { listen, task });
        self.warm_head(&model);
        Ok(format!("http://{address}/v1"))
    }

    /// One that cannot listen now is remembered, and shown.
    pub(super) fn listen_again(self: &Arc<Self>, listen: Listen) {
        if let Err(Failure { message, .. }) = self.listen(listen.clone()) {
            (self.cluster.events).log(Level::Error, "endpoint_failed", &message);
            let (model, task) = (listen.model.clone(), Err(message));
            self.endpoints.0.lock().insert(model, Open { listen, task });
        }
    }

    pub(super) fn unlisten(&self, model: &ModelName) -> CommandResult {
        let node = &self.cluster.node.name;
        match self.endpoints.0.lock().remove(model) {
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
        |api| async move |State(site): State<Site>, body| answering::answer(site, api, body).await;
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
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(middleware::from_fn_with_state(site.clone(), guard))
        .with_state(site)
}

/// The key is looked up each time, since a connection may outlast its endpoint.
async fn guard(
    State(site): State<Site>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let key =
        (site.serving.endpoints.0.lock().get(&site.model)).map(|open| open.listen.key.clone());
    let key = key.ok_or(Refusal::new(
        StatusCode::SERVICE_UNAVAILABLE,
        "this endpoint was closed",
    ))?;
    let shown = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok());
    let shown = shown
        .and_then(|value| value.split_once(' '))
        .filter(|(kind, _)| kind.eq_ignore_ascii_case("bearer"));
    let shown = shown.map_or("", |(_, key)| key.trim());
    // In a time that does not tell how much of it is right.
    let is_it = |key: &String| {
        key.len() == shown.len()
            && key
                .bytes()
                .zip(shown.bytes())
                .fold(0, |all, (a, b)| all | (a ^ b))
                == 0
    };
    match key.as_ref().is_none_or(is_it) {
        true => Ok(next.run(request).await),
        false => Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            "the API key is missing or wrong",
        )),
    }
}

impl Site {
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
