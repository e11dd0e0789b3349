use std::path::PathBuf;

use prost::Message;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn files_in(directory: &str) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(directory)?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

fn main() -> Result<()> {
    println!("cargo:rerun-if-changed=ebb");
    let public = files_in("ebb/v1")?;
    // Reflection shows the public interface only.
    let descriptor = PathBuf::from(std::env::var("OUT_DIR")?).join("public.bin");
    std::fs::write(descriptor, protox::compile(&public, ["."])?.encode_to_vec())?;

    let all = protox::compile([public, files_in("ebb/internal/v2")?].concat(), ["."])?;
    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names();
    let services = tonic_prost_build::configure().bytes(".").btree_map(".").build_transport(false);
    services.compile_fds_with_config(all, messages)?;
    Ok(())
}
