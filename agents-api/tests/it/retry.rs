//! The retry loops, on a paused clock.

use std::assert_matches;
use std::future::{pending, ready};
use std::time::Duration;

use agents_api::{ApiError, AsRequestError, Error, retry_until, retry_while};
use tokio::time::Instant;

#[derive(Debug)]
enum DownloadError {
    Request(Error),
    DiskFull,
}

impl AsRequestError for DownloadError {
    fn as_request_error(&self) -> Option<&Error> {
        match self {
            Self::Request(error) => Some(error),
            Self::DiskFull => None,
        }
    }
}

#[tokio::test(start_paused = true)]
async fn retry_until_honours_retry_after_and_the_deadline() {
    let started_at = Instant::now();
    let deadline = started_at + Duration::from_secs(50);
    let retry_after = Some(Duration::from_secs(20));
    let mut attempt_seconds = Vec::new();
    let result: Result<(), _> = retry_until(deadline, || {
        attempt_seconds.push(started_at.elapsed().as_secs());
        async { Err(ApiError { status: 429, retry_after, ..ApiError::default() }.into()) }
    })
    .await;
    assert_eq!((result.unwrap_err().status(), attempt_seconds), (Some(429), vec![0, 20, 40]));

    assert_matches!(retry_until(deadline, pending::<Result<(), _>>).await, Err(Error::Timeout));
    assert_eq!(Instant::now(), deadline);
}

#[tokio::test(start_paused = true)]
async fn retry_while_retries_only_transient_request_errors() {
    for final_result in [Ok(()), Err(DownloadError::DiskFull), Err(DownloadError::Request(Error::from_body(400, "")))] {
        let expected = format!("{final_result:?}");
        let mut results = [Err(DownloadError::Request(Error::Timeout)), final_result].into_iter();
        let result = retry_while(|| ready(results.next().expect("at most two attempts")), |_, _| true).await;
        assert_eq!(format!("{result:?}"), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn retry_while_returns_the_last_error_when_the_predicate_declines() {
    let mut attempt_count = 0;
    let attempt = || {
        attempt_count += 1;
        ready(Err::<(), _>(Error::from_body(500 + attempt_count, "")))
    };
    let result = retry_while(attempt, |error, _| error.status() < Some(506)).await;
    assert_eq!((result.unwrap_err().status(), attempt_count), (Some(506), 6));
}
