//! Images and PDFs in the results of `read`.

use std::io::Cursor;

use agents_api::Block;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use image::{ImageFormat, Rgb, RgbImage};
use serde_json::json;

use crate::files::create_sparse_file;
use crate::fixture::{TestSession, assert_contains, build_call};

fn build_image(width: u32, height: u32, format: ImageFormat) -> Vec<u8> {
    let image = RgbImage::from_fn(width, height, |x, y| Rgb([(x * 37) as u8, (y * 101) as u8, 0]));
    let mut file = Cursor::new(Vec::new());
    image.write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// Builds a PDF of empty pages, which is padded to `size` bytes after its header.
pub fn build_pdf(page_count: usize, trailer_entries: &str, size: usize) -> Vec<u8> {
    let page_references = String::from_iter((0..page_count).map(|index| format!("{} 0 R ", index + 3)));
    let mut objects = vec![
        "<</Type/Catalog/Pages 2 0 R>>".to_owned(),
        format!("<</Type/Pages/Count {page_count}/Kids[{page_references}]>>"),
    ];
    objects.resize(page_count + 2, "<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]>>".to_owned());
    let entry_count = objects.len() + 1;
    // Every offset has ten digits, so the length of the body does not depend on `start`.
    let build_body = |start: usize| {
        let (mut body, mut xref) = (String::new(), format!("xref\n0 {entry_count}\n0000000000 65535 f \n"));
        for (number, object) in (1..).zip(&objects) {
            xref += &format!("{:010} 00000 n \n", start + body.len());
            body += &format!("{number} 0 obj\n{object}\nendobj\n");
        }
        let trailer = format!("trailer\n<</Size {entry_count}/Root 1 0 R{trailer_entries}>>");
        format!("{body}{xref}{trailer}\nstartxref\n{:010}\n%%EOF\n", start + body.len())
    };
    let mut pdf = b"%PDF-1.7\n".to_vec();
    pdf.resize(size - build_body(0).len(), b'\n');
    pdf.extend(build_body(pdf.len()).into_bytes());
    pdf
}

impl TestSession {
    async fn read_blocks(&self, name: &str) -> Vec<Block> {
        let result = self.send_call(build_call("read", &json!({"file_path": name}))).await;
        assert!(!result.output.is_error, "{name}: {result:?}");
        result.output.content
    }
}

fn decode_image_block(block: &Block) -> Vec<u8> {
    BASE64_STANDARD.decode(json!(block)["source"]["data"].as_str().unwrap()).unwrap()
}

#[tokio::test]
async fn valid_media_is_returned_unchanged_by_extension_and_content() {
    let session = TestSession::start().await;
    for (name, format) in [
        ("a.png", ImageFormat::Png),
        ("misnamed.PNG", ImageFormat::Jpeg),
        ("a.gif", ImageFormat::Gif),
        ("a.webp", ImageFormat::WebP),
    ] {
        let bytes = build_image(8, 8, format);
        session.write_file(name, &bytes);
        let expected = Block::image(format.to_mime_type(), BASE64_STANDARD.encode(bytes));
        assert_eq!(session.read_blocks(name).await, [expected]);
    }
    for bytes in [build_pdf(100, "", 20_000), build_pdf(1, "", 20 << 20)] {
        session.write_file("a.pdf", &bytes);
        assert!(
            session.read_blocks("a.pdf").await == [Block::document("application/pdf", BASE64_STANDARD.encode(bytes))]
        );
    }
    for (name, content) in [("text.png", "words"), ("pdf.txt", "%PDF-")] {
        session.write_file(name, content);
        assert_eq!(session.expect_success("read", json!({"file_path": name})).await, content);
    }
    let range_input = json!({"file_path": "a.png", "view_range": [1, 2]});
    assert_contains(&session.expect_error("read", range_input).await, "view_range is not supported");
}

#[tokio::test]
async fn oversized_image_is_made_to_fit() {
    let session = TestSession::start().await;
    for (width, height, format, expected_size) in
        [(100, 9000, ImageFormat::Png, (22, 2000)), (4000, 16, ImageFormat::Jpeg, (2000, 8))]
    {
        session.write_file("a.png", build_image(width, height, format));
        let blocks = session.read_blocks("a.png").await;
        let scaled = image::load_from_memory_with_format(&decode_image_block(&blocks[0]), format).unwrap();
        assert_eq!((scaled.width(), scaled.height()), expected_size);
        assert_contains(&json!(blocks[1]).to_string(), &format!("scaled from {width} x {height}"));
    }
    create_sparse_file(&session, "padded.png", &build_image(8, 8, ImageFormat::Png), 4 << 20);
    let blocks = session.read_blocks("padded.png").await;
    assert!(blocks.len() == 1 && decode_image_block(&blocks[0]).len() < 1000);
}

#[tokio::test]
async fn broken_media_gets_an_error_with_the_cause() {
    let session = TestSession::start_with_config(|_, config| config.limits.memory_bytes = Some(8 << 20)).await;
    let truncate = |bytes: Vec<u8>| bytes[..bytes.len() * 3 / 4].to_vec();
    for (bytes, expected) in [
        (truncate(build_image(64, 64, ImageFormat::Png)), "it is damaged"),
        (truncate(build_image(64, 64, ImageFormat::Jpeg)), "it is incomplete"),
        (b"GIF89a..".to_vec(), "it is damaged"),
        (build_image(600, 600, ImageFormat::Png), "600 x 600 pixels, over the limit of 64000000 pixels or of 1 MiB"),
        (truncate(build_pdf(1, "", 600)), "it is incomplete"),
        (b"%PDF-1.7\n%%EOF".to_vec(), "it is damaged"),
        (build_pdf(1, "/Encrypt 9 0 R", 600), "has a password"),
        (build_pdf(101, "", 20_000), "101 pages, over the limit of 100"),
    ] {
        session.write_file("a.pdf", bytes);
        assert_contains(&session.expect_error("read", json!({"file_path": "a.pdf"})).await, expected);
    }
    for (signature, limit) in [("GIF89a", 32 << 20), ("%PDF-", 20 << 20)] {
        create_sparse_file(&session, "b.pdf", signature.as_bytes(), limit + 1);
        assert_contains(&session.expect_error("read", json!({"file_path": "b.pdf"})).await, &format!("{limit}-byte"));
    }
}
