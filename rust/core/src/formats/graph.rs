//! The constants of a GraphDef.
//!
//! ```text
//! graph      1 node...
//! node       1 name, 2 op, 5 attribute... { 1 key, 2 value }
//! value      2 bytes | 6 dtype | 7 shape | 8 tensor
//! tensor     1 dtype, 2 shape, 4 plain content | typed values
//! ```

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use prost::Message;

use super::package;
use crate::catalog::{Catalog, Encoding, Entry, Stored, name_from_bytes};
use crate::codec::values;
use crate::encoding::wire::{self, Fields, Value};
use crate::io::Source;
use crate::runtime::interrupt;
use crate::tensor::{DType, Dims, shape_from_proto, shape_to_proto};
use crate::{Context, Result, proto};

/// Protobuf's limit on a message.
pub const MAX_GRAPH_BYTES: u64 = 1 << 31;
/// A few bytes can describe a huge constant. Together, a graph's may outgrow their bytes by this much.
const MAX_EXPANSION_BYTES: u64 = 1 << 30;
/// What one string costs in memory beside its bytes.
const STRING_OVERHEAD: u64 = 64;

pub const NODE: u64 = 1;
const NAME: u64 = 1;
const OP: u64 = 2;
const ATTRIBUTE: u64 = 5;
const CONST: &[u8] = b"Const";
const MAPPED_CONST: &[u8] = b"ImmutableConst";

pub struct Node<'a> {
    message: &'a [u8],
    name: &'a [u8],
    op: &'a [u8],
}

impl<'a> Node<'a> {
    pub fn parse(message: &'a [u8]) -> Result<Self> {
        let text = |number| wire::last(message, number).map(Option::unwrap_or_default);
        Ok(Self { message, name: text(NAME)?, op: text(OP)? })
    }

    pub fn name(&self) -> Result<String> {
        name_from_bytes(self.name)
    }

    pub fn is_inline_constant(&self) -> bool {
        self.op == CONST
    }

    pub fn is_mapped_constant(&self) -> bool {
        self.op == MAPPED_CONST
    }

    /// The same node as an `ImmutableConst` whose value is the package element `element`.
    pub fn mapped_to(&self, element: &str, dtype: DType, shape: &[u64]) -> Result<Vec<u8>> {
        let mut node = Vec::new();
        for field in Fields(self.message).with_bytes() {
            match field? {
                (OP, ..) => wire::put_bytes(&mut node, OP, MAPPED_CONST),
                (ATTRIBUTE, ..) => {}
                (.., bytes) => node.extend_from_slice(bytes),
            }
        }
        let attributes = [
            ("dtype", vec![6 << 3, dtype.number() as u8]),
            ("memory_region_name", wire::field(2, format!("{}{element}", package::PREFIX).as_bytes())),
            ("shape", wire::field(7, &shape_to_proto(shape).encode_to_vec())),
        ];
        for (key, value) in attributes {
            wire::put_bytes(
                &mut node,
                ATTRIBUTE,
                &[wire::field(1, key.as_bytes()), wire::field(2, &value)].concat(),
            );
        }
        Ok(node)
    }

    fn attribute(&self, key: &str) -> Result<&'a [u8]> {
        let mut found = None;
        for attribute in wire::repeated(self.message, ATTRIBUTE) {
            let attribute = attribute?;
            if wire::last(attribute, 1)? == Some(key.as_bytes()) {
                found = wire::last(attribute, 2)?;
            }
        }
        found.ok_or_else(|| err!(DataLoss, "the node has no attribute {key:?}"))
    }
}

/// Whether the bytes start as a graph does. A graph has no magic, so this looks for a first node
/// that has a name and an op of printable characters.
pub fn starts_like_graph(head: &[u8]) -> bool {
    let is_word = |bytes: &[u8]| !bytes.is_empty() && bytes.iter().all(|byte| !byte.is_ascii_control());
    let mut rest = head;
    // Versions and the function library may come first.
    while let Some(Ok((2..=5, _, bytes))) = Fields(rest).with_bytes().next() {
        rest = rest.get(bytes.len()..).unwrap_or_default();
    }
    let Some(mut node) = rest.strip_prefix(b"\x0a") else { return false };
    let mut fields = crate::encoding::varint::take(&mut node).map_or(Fields(&[]), |_| Fields(node));
    matches!((fields.next(), fields.next()), (Some(Ok((NAME, Value::Bytes(name)))), Some(Ok((OP, Value::Bytes(op)))))
        if is_word(name) && is_word(op) && op.is_ascii())
}

/// A frozen graph that is a whole file.
pub fn read(source: &Arc<Source>) -> Result<Catalog> {
    let graph = Stored::plain(source, 0..source.size()?, None);
    let entries = constants(&graph, &BTreeMap::new());
    let mut catalog = Catalog::new(entries.at(|| "not a whole GraphDef (cut short?)")?.0)?;
    catalog.graph = Some(graph);
    Ok(catalog)
}

/// The graph's constants, and for each that is mapped, the element that holds it.
pub fn constants(graph: &Stored, elements: &BTreeMap<String, Stored>) -> Result<(Vec<Entry>, Vec<String>)> {
    ensure!(
        graph.size() <= MAX_GRAPH_BYTES,
        DataLoss,
        "a graph of {} bytes is over the 2 GiB limit",
        graph.size()
    );
    let bytes = graph.bytes(true)?;
    let budget = MAX_EXPANSION_BYTES.saturating_add(graph.source.size()?.saturating_mul(8));
    let mut parser = Parser { graph, bytes: &bytes, elements, budget, used: Vec::new() };
    let mut entries = Vec::new();
    for node in wire::repeated(&bytes, NODE) {
        interrupt::check()?;
        let node = Node::parse(node?)?;
        if node.is_inline_constant() || node.is_mapped_constant() {
            let name = node.name()?;
            let entry = if node.is_inline_constant() { parser.inline(&node) } else { parser.mapped(&node) };
            entries.push(entry.in_tensor(&name)?);
        }
    }
    Ok((entries, parser.used))
}

struct Parser<'a> {
    graph: &'a Stored,
    bytes: &'a [u8],
    elements: &'a BTreeMap<String, Stored>,
    /// The bytes that further constants may take in memory.
    budget: u64,
    used: Vec<String>,
}

impl Parser<'_> {
    fn inline(&mut self, node: &Node) -> Result<Entry> {
        let tensor = wire::last(node.attribute("value")?, 8)?
            .ok_or_else(|| err!(DataLoss, "its value is no tensor"))?;
        let dtype = DType::from_number(wire::last_varint(tensor, 1)? as i32);
        let shape = parse_shape(wire::last(tensor, 2)?, dtype)?;
        let content = wire::last(tensor, 4)?.filter(|content| !content.is_empty());
        let encoding = match content {
            Some(_) if dtype == DType::STRING => Encoding::ContentStrings,
            Some(_) => Encoding::Plain,
            None => Encoding::Message { padded: true },
        };
        let last_string = wire::last(tensor, values::STRING_FIELD)?.map_or(0, |string| string.len() as u64);
        let stored = Stored { range: self.place(content.unwrap_or(tensor)), encoding, ..self.graph.clone() };
        let mut entry = Entry::whole(node.name()?, dtype, shape, stored);
        if dtype == DType::STRING {
            let listed = wire::repeated(tensor, values::STRING_FIELD).count() as u64;
            let repeated = if content.is_some() { 0 } else { entry.elements().saturating_sub(listed) };
            self.charge(&mut entry, repeated.saturating_mul(STRING_OVERHEAD + last_string));
        } else {
            let bytes = entry.bytes();
            self.charge(&mut entry, bytes);
        }
        Ok(entry)
    }

    fn mapped(&mut self, node: &Node) -> Result<Entry> {
        let dtype = DType::from_number(wire::last_varint(node.attribute("dtype")?, 6)? as i32);
        let shape = parse_shape(wire::last(node.attribute("shape")?, 7)?, dtype)?;
        let region =
            name_from_bytes(wire::last(node.attribute("memory_region_name")?, 2)?.unwrap_or_default())?;
        let Some((name, element)) =
            region.strip_prefix(package::PREFIX).and_then(|name| self.elements.get_key_value(name))
        else {
            let mut entry = Entry::new(node.name()?, dtype, shape);
            entry.spoil(err!(DataLoss, "its value is in region {region:?}, which this file does not hold"));
            return Ok(entry);
        };
        self.used.push(name.clone());
        // A region may be longer than its tensor. If it is shorter, reading says so.
        let size = (shape.iter().product::<u64>() * dtype.size()).min(element.size());
        let stored = Stored { range: element.range.start..element.range.start + size, ..element.clone() };
        let mut entry = Entry::whole(node.name()?, dtype, shape, stored);
        self.charge(&mut entry, size);
        Ok(entry)
    }

    fn charge(&mut self, entry: &mut Entry, bytes: u64) {
        match self.budget.checked_sub(bytes) {
            Some(left) => self.budget = left,
            None => entry.spoil(err!(
                Unimplemented,
                "it would expand to {bytes} bytes, and a graph's constants may outgrow it by 1 GiB at most"
            )),
        }
    }

    /// Where part of the graph lies in its file.
    fn place(&self, part: &[u8]) -> Range<u64> {
        let within = wire::range_in(self.bytes, part);
        self.graph.range.start + within.start as u64..self.graph.range.start + within.end as u64
    }
}

fn parse_shape(message: Option<&[u8]>, dtype: DType) -> Result<Dims> {
    shape_from_proto(message.map(proto::Shape::decode).transpose()?.as_ref(), dtype)
}
