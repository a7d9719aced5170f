//! A buffer or parts, where one queue holds both.

use super::{Buffer, Parts};

/// The memory of an operation.
#[derive(Debug)]
pub(crate) enum Value {
    Buffer(Buffer),
    Parts(Parts),
}

/// [`Buffer`] or [`Parts`].
pub(crate) trait Payload: Sized {
    const TAKES_PARTS: bool;

    fn into_value(self) -> Value;
    fn from_value(value: Value) -> Option<Self>;
}

impl Payload for Buffer {
    const TAKES_PARTS: bool = false;

    fn into_value(self) -> Value {
        Value::Buffer(self)
    }

    fn from_value(value: Value) -> Option<Self> {
        if let Value::Buffer(buffer) = value { Some(buffer) } else { None }
    }
}

impl Payload for Parts {
    const TAKES_PARTS: bool = true;

    fn into_value(self) -> Value {
        Value::Parts(self)
    }

    fn from_value(value: Value) -> Option<Self> {
        Some(match value {
            Value::Buffer(buffer) => buffer.into(),
            Value::Parts(parts) => parts,
        })
    }
}

impl Value {
    /// Drops them, and only then wakes those who wait for the first one's pool. A thread on the same
    /// CPU would else be switched to for each buffer.
    pub(crate) fn release_all(values: &mut Vec<Self>) {
        let _wake = match &values[..] {
            [Self::Buffer(first), _, ..] => first.postpone_waking(),
            _ => None,
        };
        values.clear();
    }

    /// Whether a caller who takes `V` can have it. One who takes parts can have a buffer too.
    pub(crate) fn suits<V: Payload>(&self) -> bool {
        V::TAKES_PARTS || matches!(self, Self::Buffer(_))
    }
}
