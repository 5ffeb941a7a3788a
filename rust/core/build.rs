//! Compiles `proto/` with protox, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = "../../proto";
    println!("cargo:rerun-if-changed={folder}");
    let files = ["checkpoint.proto", "object_graph.proto", "package.proto", "record_index.proto"];
    prost_build::compile_fds(protox::compile(files, [folder])?)?;
    Ok(())
}
