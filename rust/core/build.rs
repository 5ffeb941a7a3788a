//! Compiles `proto/` with protox, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = "../../proto";
    println!("cargo:rerun-if-changed={folder}");
    let files = ["checkpoint.proto", "object_graph.proto", "package.proto", "record_index.proto"];
    // Few entries have block checksums, and there can be millions of entries.
    prost_build::Config::new()
        .boxed(".tensorpack.BundleEntry.blocks")
        .compile_fds(protox::compile(files, [folder])?)?;
    Ok(())
}
