//! The bounds and the reproducibility of retry delays, and the schedule of status checks.

use std::time::Duration;

use agents_api::{ApiError, Backoff, next_check_offset};

fn take_delays(backoff: &mut Backoff, count: usize) -> Vec<Duration> {
    (0..count).map(|_| backoff.next_delay()).collect()
}

#[test]
fn each_delay_is_in_the_upper_half_of_a_doubling_nominal_delay() {
    let nominal_millis = [250, 500, 1000, 2000, 4000, 8000, 10_000, 10_000, 10_000];
    for seed in 0..1000 {
        fastrand::seed(seed);
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
        // The second pass follows a reset.
        for _ in 0..2 {
            for nominal_delay in nominal_millis.map(Duration::from_millis) {
                let delay = backoff.next_delay();
                assert!((nominal_delay / 2..=nominal_delay).contains(&delay), "seed {seed}: {delay:?}");
            }
            backoff.reset();
        }
    }
}

#[test]
fn the_fastrand_seed_determines_the_delays() {
    let generate_delays = |seed| {
        fastrand::seed(seed);
        let mut backoff = Backoff::default();
        let before_reset = take_delays(&mut backoff, 10);
        backoff.reset();
        (before_reset, take_delays(&mut backoff, 10))
    };
    assert_eq!(generate_delays(1), generate_delays(1));
    assert_ne!(generate_delays(1), generate_delays(2));
    let (before_reset, after_reset) = generate_delays(1);
    assert_ne!(before_reset, after_reset);
}

#[test]
fn retry_after_extends_a_delay_and_never_shortens_it() {
    let get_first_delay = |retry_after| {
        let error = ApiError { status: 429, retry_after: Some(retry_after), ..ApiError::default() };
        Backoff::default().next_delay_after(&error.into())
    };
    assert_eq!(get_first_delay(Duration::from_secs(60)), Duration::from_secs(60));
    assert!(get_first_delay(Duration::from_millis(1)) >= Duration::from_millis(100));
}

#[test]
fn the_check_interval_doubles_up_to_its_maximum() {
    let interval_range = Duration::from_mins(1)..=Duration::from_mins(16);
    let offsets =
        std::iter::successors(Some(Duration::ZERO), |&offset| Some(next_check_offset(offset, interval_range.clone())));
    let minutes: Vec<_> = offsets.take(9).map(|offset| offset.as_secs() / 60).collect();
    assert_eq!(minutes, [0, 1, 2, 4, 8, 16, 32, 48, 64]);
}
