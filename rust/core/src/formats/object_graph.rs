//! What a TF 2 object graph says of a checkpoint's keys.

use prost::Message;

use crate::Result;
use crate::proto::ObjectGraph;
use crate::proto::object_graph::Node;

/// Keras optimizers keep the model's own weights in a list of this name.
const TRAINED_WEIGHTS: &str = "_trainable_variables";

pub struct Variable {
    pub key: String,
    /// The name that it had in the program, which may be empty.
    pub name: String,
    pub is_optimizer_state: bool,
}

/// Optimizer state is every slot, and whatever can be reached only through an optimizer.
///
/// A key's text cannot tell: it is just the shortest path to the variable, and for a Keras weight
/// that often leads through the optimizer.
pub fn variables(message: &[u8]) -> Result<Vec<Variable>> {
    let nodes = ObjectGraph::decode(message)?.nodes;
    let (mut in_model, mut pending) = (vec![false; nodes.len()], vec![0]);
    while let Some(id) = pending.pop() {
        if let Some((node, seen @ false)) = nodes.get(id).zip(in_model.get_mut(id)) {
            *seen = true;
            let optimizer = is_optimizer(node);
            let kept = node.children.iter().filter(|child| !optimizer || child.name == TRAINED_WEIGHTS);
            pending.extend(kept.map(|child| child.node as usize));
        }
    }
    for slot in nodes.iter().flat_map(|node| &node.slots) {
        in_model.get_mut(slot.node as usize).into_iter().for_each(|flag| *flag = false);
    }
    let attributes = nodes.into_iter().zip(in_model).flat_map(|(node, in_model)| {
        let is_optimizer_state = !in_model;
        node.attributes.into_iter().map(move |at| Variable {
            key: at.key,
            name: at.variable_name,
            is_optimizer_state,
        })
    });
    Ok(attributes.collect())
}

fn is_optimizer(node: &Node) -> bool {
    let has = |names: &[&str]| node.children.iter().any(|child| names.contains(&child.name.as_str()));
    let counts_steps = has(&["iter", "iterations", "_iterations"]);
    !node.slots.is_empty() || counts_steps && has(&["learning_rate", "_learning_rate", "decay", "_variables"])
}
