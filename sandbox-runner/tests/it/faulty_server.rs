//! The tool client against a fake server that sends invalid replies, or none.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;
use tool_protocol::{Block, CallStatus, ToolOutput};

use crate::fixture::{
    assert_contains, build_bash_call, build_call, create_temp_dir, encode_frame, get_text, with_timeout,
};
use crate::tool_client::ToolClient;

enum FakeReply {
    Output(ToolOutput),
    RawBytes(Vec<u8>),
}

pub async fn connect_fake_server(socket: &Path) -> UnixStream {
    let mut stream = UnixStream::connect(socket).await.unwrap();
    stream.write_all(&encode_frame(json!("Ready"))).await.unwrap();
    stream
}

pub async fn read_frame(stream: &mut UnixStream) -> Value {
    let mut body = vec![0; with_timeout(stream.read_u32()).await.unwrap() as usize];
    stream.read_exact(&mut body).await.unwrap();
    serde_json::from_slice(&body).unwrap()
}

pub fn encode_result(call_id: Value, output: &ToolOutput) -> Vec<u8> {
    encode_frame(json!({"Answer": [call_id, {"output": output, "ending": "Completed"}]}))
}

#[tokio::test]
async fn client_validates_every_reply() {
    let temp_dir = create_temp_dir();
    let socket = temp_dir.path().join("tools.sock");
    let client = ToolClient::listen(&socket).unwrap();
    let build_image =
        |data: &str| ToolOutput { content: vec![Block::image("image/png", data.into())], is_error: false };
    let mut connection = None;
    for (reply, expected) in [
        (FakeReply::Output(build_image("!")), "not valid base64"),
        (FakeReply::Output(build_image("AAAA")), "not a PNG"),
        (FakeReply::Output(ToolOutput { is_error: true, ..build_image("R0lGODlh") }), "only text"),
        (FakeReply::Output(ToolOutput::text("x".repeat(2 << 20))), "1 MiB"),
        (FakeReply::RawBytes(vec![0xff; 4]), "The sandbox ended"),
        (FakeReply::RawBytes(encode_frame(json!({"Stop": 1}))), "The sandbox ended"),
    ] {
        if connection.is_none() {
            connection = Some(connect_fake_server(&socket).await);
        }
        let stream = connection.as_mut().unwrap();
        let send_reply = async {
            let call_id = read_frame(stream).await["Call"][0].take();
            let unsolicited_frame = encode_result(json!(999), &ToolOutput::text("unsolicited"));
            let reply_bytes = match reply {
                FakeReply::Output(output) => encode_result(call_id, &output),
                FakeReply::RawBytes(bytes) => bytes,
            };
            stream.write_all(&[unsolicited_frame, reply_bytes].concat()).await.unwrap();
        };
        let call = with_timeout(client.call_tool(build_bash_call("true"), CancellationToken::new()));
        let (result, ()) = tokio::join!(call, send_reply);
        assert_contains(&get_text(&result), expected);
        connection.take_if(|_| result.status == CallStatus::Interrupted);
    }
}

#[tokio::test]
async fn call_times_out_and_disconnects_if_the_server_never_replies() {
    let temp_dir = create_temp_dir();
    let socket = temp_dir.path().join("tools.sock");
    let client = ToolClient::listen(&socket).unwrap();
    let mut stream = connect_fake_server(&socket).await;
    let pause_clock_once_sent = async {
        read_frame(&mut stream).await;
        tokio::time::pause();
    };
    let call = client.call_tool(build_bash_call("true"), CancellationToken::new());
    let (result, ()) = tokio::join!(call, pause_clock_once_sent);
    tokio::time::resume();
    assert_eq!(get_text(&result), "tool 'bash' timed out");
    with_timeout(stream.read_to_end(&mut Vec::new())).await.unwrap();
}

#[tokio::test]
async fn client_waits_as_long_as_a_bash_call_requests() {
    let temp_dir = create_temp_dir();
    let socket = temp_dir.path().join("tools.sock");
    let client = ToolClient::listen(&socket).unwrap();
    let mut stream = connect_fake_server(&socket).await;
    let reply_late = async {
        let call_id = read_frame(&mut stream).await["Call"][0].take();
        tokio::time::pause();
        tokio::time::sleep(Duration::from_secs(590)).await;
        tokio::time::resume();
        stream.write_all(&encode_result(call_id, &ToolOutput::text("built"))).await.unwrap();
    };
    let request = build_call("bash", &json!({"command": "make", "timeout_ms": 600_000}));
    let (result, ()) = tokio::join!(client.call_tool(request, CancellationToken::new()), reply_late);
    assert_eq!(get_text(&result), "built");
}
