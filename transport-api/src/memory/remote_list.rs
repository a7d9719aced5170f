//! Several remote handles in few bytes.

use bytes::{Buf, BufMut};

use super::remote::checksum;
use super::{Access, Buffer, Pool, RemoteHandle};
use crate::error::cause;
use crate::{Error, Step};

const MAGIC: [u8; 2] = *b"eL";
const VERSION: u8 = 1;

impl RemoteHandle {
    /// The most handles in a list.
    pub const MAX_IN_LIST: usize = 1024;

    /// Encodes several handles, with a version and a checksum, and leaves out their leading zeros.
    ///
    /// Two always fit the 55 bytes of connect data that verbs has, and usually three. For more, or
    /// on a host with several adapters, use
    /// [`exchange_handles`](crate::aio::AsyncChannel::exchange_handles).
    ///
    /// # Errors
    ///
    /// [`TooLong`](crate::ErrorKind::TooLong) for more than [`MAX_IN_LIST`](Self::MAX_IN_LIST).
    ///
    /// # Examples
    ///
    /// ```
    /// use evfab::{Access, RemoteHandle};
    ///
    /// let ring = RemoteHandle::new(0x0018_2f04, 0x7f3a_5c00_0000, 1 << 30, Access::REMOTE_WRITE);
    /// let head = RemoteHandle::new(0x0018_3005, 0x7f3a_9e21_3000, 4096, Access::REMOTE_READ);
    /// let data = RemoteHandle::encode_list(&[ring, head])?;
    /// assert!(data.len() <= 55);
    /// assert_eq!(RemoteHandle::decode_list(&data)?, [ring, head]);
    /// # Ok::<(), evfab::Error>(())
    /// ```
    pub fn encode_list(handles: &[Self]) -> Result<Vec<u8>, Error> {
        check_count(handles.len())?;
        let mut bytes = [&MAGIC[..], &[VERSION]].concat();
        for handle in handles {
            let fields = [handle.key(), handle.base(), handle.size()];
            let [key, base, size] = fields.map(|field| 8 - field.leading_zeros() as u8 / 8);
            bytes.put_slice(&[handle.access().bits() << 4 | key, base << 4 | size]);
            for (field, len) in fields.into_iter().zip([key, base, size]) {
                bytes.put_uint_le(field, len.into());
            }
        }
        bytes.extend(checksum(&bytes));
        Ok(bytes)
    }

    /// Decodes what [`encode_list`](Self::encode_list) made, and refuses anything else.
    pub fn decode_list(bytes: &[u8]) -> Result<Vec<Self>, Error> {
        let damaged = cause::DAMAGED_HANDLE.at(Step::UseMemory);
        let checked = bytes.split_last_chunk().filter(|(checked, sum)| **sum == checksum(checked));
        let Some([version, rest @ ..]) =
            checked.and_then(|(checked, _)| checked.strip_prefix(&MAGIC))
        else {
            return Err(damaged);
        };
        if *version != VERSION {
            let newer = cause::NEWER_HANDLE.at(Step::UseMemory);
            return Err(newer.sizes((*version).into(), VERSION.into()));
        }
        let (mut rest, mut handles) = (rest, Vec::new());
        while !rest.is_empty() {
            handles.push(decode_one(&mut rest).ok_or(damaged)?);
            check_count(handles.len())?;
        }
        Ok(handles)
    }

    /// A message with `own`, and a buffer for the peer's.
    pub(crate) fn buffers_to_exchange(
        own: &[Self],
        pool: &Pool,
    ) -> Result<(Buffer, Buffer), Error> {
        let list = Self::encode_list(own)?;
        if list.len() > pool.buffer_size() {
            return Err(cause::COPY_TOO_LONG.at(Step::Send).sizes(list.len(), pool.buffer_size()));
        }
        let (mut outgoing, incoming) =
            pool.take().zip(pool.take()).ok_or(cause::POOL_EMPTY.at(Step::Send))?;
        outgoing.put_slice(&list);
        Ok((outgoing, incoming))
    }
}

fn check_count(count: usize) -> Result<(), Error> {
    if count > RemoteHandle::MAX_IN_LIST {
        let error = cause::TOO_MANY_HANDLES.at(Step::UseMemory);
        return Err(error.sizes(count, RemoteHandle::MAX_IN_LIST));
    }
    Ok(())
}

fn decode_one(bytes: &mut &[u8]) -> Option<RemoteHandle> {
    let [first, second] = bytes.try_get_u16().ok()?.to_be_bytes();
    let mut field = |len: u8| (len <= 8).then(|| bytes.try_get_uint_le(len.into()).ok())?;
    let (key, base, size) = (field(first & 15)?, field(second >> 4)?, field(second & 15)?);
    Some(RemoteHandle::new(key, base, size, Access::from_bits(first >> 4)?))
}
