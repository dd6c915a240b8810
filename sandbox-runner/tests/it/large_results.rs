//! Large results wait for the tool client's byte budget, and do not delay other calls.

use std::pin::pin;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tool_protocol::ToolOutput;
use tool_protocol::framing::MAX_FRAME_BYTES;

use crate::faulty_server::{connect_fake_server, encode_result, read_frame};
use crate::fixture::{TestSession, build_bash_call, build_call, create_temp_dir, encode_frame, get_text, with_timeout};
use crate::media::build_pdf;
use crate::tool_client::ToolClient;

#[tokio::test]
async fn only_a_large_result_has_a_reservation() {
    let session = TestSession::start().await;
    for (byte_count, has_reservation) in [(3_000, false), (600_000, true)] {
        session.write_file("a.pdf", build_pdf(1, "", byte_count));
        let result = session.send_call(build_call("read", &json!({"file_path": "a.pdf"}))).await;
        assert_eq!((result.output.byte_count(), result.reservation.is_some()), (byte_count / 3 * 4, has_reservation));
    }
}

#[tokio::test]
async fn a_result_is_requested_only_after_earlier_results_are_dropped() {
    let temp_dir = create_temp_dir();
    let socket = temp_dir.path().join("tools.sock");
    let client = ToolClient::listen(&socket).unwrap();
    let mut stream = connect_fake_server(&socket).await;
    let [first, second, small] = [(); 3].map(|()| {
        let client = client.clone();
        tokio::spawn(async move { client.call_tool(build_bash_call("true"), CancellationToken::new()).await })
    });
    for call_id in 0..3 {
        assert_eq!(read_frame(&mut stream).await["Call"][0], call_id);
    }
    let encode_text = |call_id: u64, text: &str| encode_result(Value::from(call_id), &ToolOutput::text(text));
    let announcements = [0, 1].map(|call_id| encode_frame(json!({"ResultReady": [call_id, MAX_FRAME_BYTES]})));
    stream.write_all(&announcements.concat()).await.unwrap();
    assert_eq!(read_frame(&mut stream).await, json!({"SendResult": 0}));
    stream.write_all(&[encode_text(0, "first"), encode_text(2, "small")].concat()).await.unwrap();
    let first_result = with_timeout(first).await.unwrap();
    assert_eq!(get_text(&with_timeout(small).await.unwrap()), "small");

    {
        let mut next_request = pin!(read_frame(&mut stream));
        assert!(timeout(Duration::from_millis(100), &mut next_request).await.is_err());
        drop(first_result);
        assert_eq!(next_request.await, json!({"SendResult": 1}));
    }
    stream.write_all(&encode_text(1, "second")).await.unwrap();
    assert_eq!(get_text(&with_timeout(second).await.unwrap()), "second");
}
