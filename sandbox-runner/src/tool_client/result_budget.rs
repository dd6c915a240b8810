//! Bounds the memory of the large results that the runner has received and not yet posted.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tool_protocol::framing::MAX_FRAME_BYTES;

/// One result of the maximum size. The runner's memory use is about four times this, because the request that posts a
/// result and the event that repeats it on the stream are copies.
const BUDGET_BYTES: usize = MAX_FRAME_BYTES;

pub struct ResultBudget(Arc<Semaphore>);

/// A part of a [`ResultBudget`], which is released when the last clone is dropped.
#[derive(Clone, Debug)]
pub struct Reservation {
    _permit: Arc<OwnedSemaphorePermit>,
}

impl ResultBudget {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(BUDGET_BYTES)))
    }

    /// Waits until `byte_count` bytes are available. Reservations are granted in order.
    pub fn reserve_bytes(&self, byte_count: usize) -> impl Future<Output = Reservation> + use<> {
        let permit = self.0.clone().acquire_many_owned(byte_count.min(BUDGET_BYTES) as u32);
        async { Reservation { _permit: Arc::new(permit.await.expect("the semaphore is never closed")) } }
    }
}
