//! Implements the traits of `request.rs` for each call, from the proto files and the service config.

use std::fmt::Write;
use std::path::PathBuf;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    println!("cargo:rerun-if-changed=../service-config.json");
    println!("cargo:rerun-if-changed=../../proto/ebb/v1");
    let config: serde_json::Value = serde_json::from_str(include_str!("../service-config.json"))?;
    let harmless = config["methodConfig"][0]["name"].as_array().ok_or("no call is harmless")?;
    let files = std::fs::read_dir("../../proto/ebb/v1")?.map(|entry| Ok(entry?.path()));
    let mut compiler = protox::Compiler::new(["../../proto"])?;
    let pool = compiler.open_files(files.collect::<Result<Vec<_>>>()?)?.descriptor_pool();

    let mut code = String::new();
    for method in pool.services().flat_map(|service| Vec::from_iter(service.methods())) {
        let (service, name) = (method.parent_service().full_name(), method.name());
        let (input, output) = (method.input(), method.output());
        let (request, response) = (input.name(), output.name());
        let has = |field| input.get_field_by_name(field).is_some();
        let is_harmless =
            harmless.iter().any(|it| it["service"] == service && it["method"] == name);
        let part = |is_there, code| if is_there { code } else { "" };
        let id = part(
            has("request_id"),
            "fn request_id(&mut self) -> Option<&mut Option<String>> { Some(&mut self.request_id) }",
        );
        let limits = match (has("write_before"), has("requests") && !is_harmless) {
            (true, _) => "vec![&mut self.write_before]",
            (_, true) => "self.requests.iter_mut().map(|it| &mut it.write_before).collect()",
            _ => "Vec::new()",
        };
        let fenced =
            part(has("if_not_modified"), "fn is_fenced(&self) -> bool { self.if_not_modified }");
        let is_streamed = method.is_server_streaming();
        writeln!(
            code,
            "impl Request for v1::{request} {{
                type Response = v1::{response};
                const PATH: &str = \"/{service}/{name}\";
                const IS_HARMLESS: bool = {is_harmless};
                fn time_limits(&mut self) -> Vec<&mut Option<Timestamp>> {{ {limits} }}
                {id} {fenced}
            }}"
        )?;
        if has("page_token") {
            writeln!(
                code,
                "impl Paged for v1::{request} {{
                    const IS_STREAMED: bool = {is_streamed};
                    fn go_past(&mut self, page: &v1::{response}) -> bool {{
                        self.page_token.clone_from(&page.next_page_token);
                        !self.page_token.is_empty()
                    }}
                }}"
            )?;
        }
    }
    Ok(std::fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("requests.rs"), code)?)
}
