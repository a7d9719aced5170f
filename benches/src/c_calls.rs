//! The calls that a C program makes for a message.

use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ptr::null;

use evfab_capi::transport::buffer::{
    evfab_buffer, evfab_buffer_release, evfab_pool_free, evfab_pool_new, evfab_pool_take,
};
use evfab_capi::transport::channel::{evfab_channel_free, evfab_receive, evfab_send};
use evfab_capi::transport::connecting::evfab_connect;
use evfab_capi::transport::event::evfab_event;
use evfab_capi::transport::{evfab_poll_sized, evfab_transport};

/// From taking a buffer, through one poll, to its return to the pool. Each call goes through a
/// pointer, as it does to a shared library, so that none is inlined.
#[inline(never)]
pub fn through_c(size: usize, repeats: usize, sends: bool) {
    let (transport, mut event) = (evfab_transport::new(crate::null()), evfab_event::default());
    let (mut pool, mut channel) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (take, send, receive, poll, release) = black_box((
        evfab_pool_take as extern "C" fn(_) -> *mut evfab_buffer,
        evfab_send as extern "C" fn(_, _, usize, u64) -> _,
        evfab_receive as extern "C" fn(_, _, u64) -> _,
        evfab_poll_sized as unsafe extern "C" fn(_, _, usize, usize) -> _,
        evfab_buffer_release as unsafe extern "C" fn(_) -> _,
    ));
    // SAFETY: it keeps to the header, and checks that each object was made.
    unsafe {
        assert!(evfab_pool_new(Some(&transport), 1, size, Some(&mut pool)) == 0);
        assert!(
            evfab_connect(Some(&transport), c"127.0.0.1:1".as_ptr(), null(), Some(&mut channel))
                == 0
        );
        let (pool, channel) = (pool.assume_init(), channel.assume_init());
        while poll(Some(&transport), &raw mut event, 1, size_of::<evfab_event>()) == 0 {}
        let mut complete = |posted| {
            assert!(
                posted == 0
                    && poll(Some(&transport), &raw mut event, 1, size_of::<evfab_event>()) == 1
            );
            release(event.buffer);
        };
        match sends {
            true => (0..repeats).for_each(|_| {
                complete(send(channel.as_ref(), take(pool.as_ref()).as_ref(), size, 0))
            }),
            false => (0..repeats)
                .for_each(|_| complete(receive(channel.as_ref(), take(pool.as_ref()).as_ref(), 0))),
        }
        evfab_channel_free(channel);
        evfab_pool_free(Some(Box::from_raw(pool)));
    }
}
