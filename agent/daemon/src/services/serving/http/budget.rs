//! The memory that the requests of all endpoints share, and reading a body within it.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures::StreamExt;
use serde_json::{Map, Value};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};
use zwerm_proto::Failure;
use zwerm_proto::serving::MAX_PROMPT_BYTES;

use super::refusal::Refusal;

const BUDGET: usize = 64 << 20;
/// Each request has this much besides, so large ones cannot lock out small ones. The limit on
/// connections bounds the sum.
pub const ALLOWANCE: usize = 16 << 10;
const MAX_BODY: usize = 8 << 20;
/// A body may pause this long, and fall this far behind [`MIN_BYTES_A_SECOND`].
const PAUSE_LIMIT: Duration = Duration::from_secs(10);
const MIN_BYTES_A_SECOND: f64 = 65_536.0;
/// Parsed JSON takes up to a hundred times its text's size, so its parts are counted first:
/// strings, lists and objects, and all items, of which most can be a prompt's token ids.
const MAX_STRINGS_AND_CONTAINERS: usize = 1 << 16;
const MAX_ITEMS: usize = MAX_PROMPT_BYTES / 4 + MAX_STRINGS_AND_CONTAINERS;

pub struct Budget {
    /// A permit for each byte.
    bytes: Arc<Semaphore>,
    /// Large bodies are parsed one at a time.
    parsing: Mutex<()>,
}

/// One request's share, which it holds until its response is complete.
pub struct Reservation {
    bytes: Arc<Semaphore>,
    size: usize,
    permit: Option<OwnedSemaphorePermit>,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            bytes: Semaphore::new(BUDGET).into(),
            parsing: Mutex::default(),
        }
    }
}

impl Budget {
    /// Reads a JSON object, and gives it to `convert`.
    pub async fn read<T>(
        &self,
        body: Body,
        convert: impl FnOnce(Map<String, Value>) -> Result<T, Failure>,
    ) -> Result<(T, Reservation), Refusal> {
        let mut reservation = Reservation {
            bytes: self.bytes.clone(),
            size: 0,
            permit: None,
        };
        let text = receive(body, &mut reservation).await?;
        check_parts(&text)?;
        let _turn = match text.len() > ALLOWANCE {
            true => Some(self.parsing.lock().await),
            false => None,
        };
        let object = serde_json::from_slice(&text).map_err(|error| {
            Failure::usage(format!(
                "the body is no JSON object: {:.200}",
                error.to_string()
            ))
        })?;
        Ok((convert(object)?, reservation))
    }
}

impl Reservation {
    /// Takes that many more bytes of the budget, or refuses the request if they are not free.
    pub fn grow(&mut self, bytes: usize) -> Result<(), Refusal> {
        let held = self.size.saturating_sub(ALLOWANCE);
        let more = (self.size + bytes).saturating_sub(ALLOWANCE) - held;
        let permit = self.bytes.clone().try_acquire_many_owned(more as u32);
        let permit = permit.map_err(|_| {
            let text = format!(
                "requests, and answers that are not streamed, have used up their {} MiB on this node",
                BUDGET >> 20
            );
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, text)
        })?;
        match &mut self.permit {
            Some(held) => held.merge(permit),
            None => self.permit = Some(permit),
        }
        self.size += bytes;
        Ok(())
    }
}

/// Reads a body within the limits on size and speed. One that declares its length is refused, or
/// has its room, before any of it is read.
async fn receive(body: Body, reservation: &mut Reservation) -> Result<Vec<u8>, Refusal> {
    let mut make_room = |size: usize| {
        if size > MAX_BODY {
            let text = format!("a request has {MAX_BODY} bytes at most");
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, text));
        }
        reservation.grow(size.saturating_sub(reservation.size))
    };
    let declared = body.size_hint().lower() as usize;
    make_room(declared)?;
    let mut text = Vec::with_capacity(declared);
    let mut chunks = body.into_data_stream();
    let began = Instant::now();
    loop {
        let due = began + Duration::from_secs_f64(text.len() as f64 / MIN_BYTES_A_SECOND);
        let chunk = timeout_at(due.min(Instant::now()) + PAUSE_LIMIT, chunks.next()).await;
        let slow = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly");
        let Some(chunk) = chunk.map_err(slow)? else {
            return Ok(text);
        };
        let chunk = chunk.map_err(|_| Failure::usage("the body is broken off"))?;
        make_room(text.len() + chunk.len())?;
        text.extend_from_slice(&chunk);
    }
}

/// Refuses JSON with so many parts that parsing it would take too much memory. It does not
/// validate: the parser stops where the text stops being JSON.
fn check_parts(text: &[u8]) -> Result<(), Failure> {
    let mut strings_and_containers = 0;
    let mut commas = 0;
    let mut is_in_string = false;
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        match (byte, is_in_string) {
            (b'\\', true) => _ = bytes.next(),
            (b'"', true) => is_in_string = false,
            (b'"' | b'[' | b'{', false) => {
                is_in_string = *byte == b'"';
                strings_and_containers += 1;
            }
            (b',', false) => commas += 1,
            _ => {}
        }
    }
    if strings_and_containers > MAX_STRINGS_AND_CONTAINERS {
        return Err(Failure::usage(format!(
            "a request has at most {MAX_STRINGS_AND_CONTAINERS} strings, lists and objects: send fewer messages"
        )));
    }
    if commas >= MAX_ITEMS {
        return Err(Failure::usage(format!(
            "a request has at most {MAX_ITEMS} items: send fewer tokens"
        )));
    }
    Ok(())
}
