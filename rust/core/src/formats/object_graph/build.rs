//! Makes the object graph of variables that are named by their paths of attributes.

use std::collections::HashMap;

use super::KEY;
use super::keys::{self, VARIABLE_VALUE};
use super::message::{Attribute, Child, Graph, ROOT};
use crate::{Context, Result};

/// The key for each path, such as `model/blocks/0`, and the graph.
pub fn build(paths: &[String]) -> Result<(Vec<String>, Vec<u8>)> {
    let mut graph = Graph::with_root();
    let mut children: HashMap<(usize, &str), usize> = HashMap::new();
    let mut all_keys = Vec::new();
    for path in paths {
        check_path(path).in_tensor(path)?;
        let mut id = ROOT;
        for name in path.split('/') {
            let parent = id;
            id = *children.entry((parent, name)).or_insert_with(|| {
                let child = graph.add_node();
                if let Some(node) = graph.nodes.get_mut(parent) {
                    node.children.push(Child::new(name, child));
                }
                child
            });
        }
        let key = keys::of_variable(path);
        if let Some(node) = graph.nodes.get_mut(id) {
            node.attributes.push(Attribute::new(VARIABLE_VALUE, path, &key));
        }
        all_keys.push(key);
    }
    Ok((all_keys, graph.encode()))
}

fn check_path(path: &str) -> Result<()> {
    ensure!(
        path != KEY && !path.contains("/.ATTRIBUTES/"),
        InvalidArgument,
        "this is a TF 2 key already, and object_graph takes paths of attributes, such as model/blocks/0"
    );
    ensure!(!path.split('/').any(str::is_empty), InvalidArgument, "an attribute of this path has no name");
    Ok(())
}
