//! The edges at which providers differ.

use evfab_api::Access;
use evfab_api::HandleId;
use evfab_api::provider::{Provider, RemoteAddress};

use super::rig::{CLIENT, LISTENER, RECEIVE, Rig, SERVER};

macro_rules! scenarios {
    ($($name:ident($rig:ident) $body:block)*) => {
        pub fn all<P: Provider>() -> Vec<Scenario<P>> {
            vec![$((stringify!($name), |$rig| $body),)*]
        }
    };
}

pub type Scenario<P> = (&'static str, fn(&mut Rig<P>));

fn write_and_look<P: Provider>(rig: &mut Rig<P>, target: RemoteAddress) {
    rig.connect();
    rig.receive(SERVER, 100, RECEIVE);
    rig.write(target, None);
    rig.settle();
    rig.show_memory();
}

fn receive_without_polling<P: Provider>(rig: &mut Rig<P>) {
    rig.connect();
    rig.receive(SERVER, 5000, RECEIVE);
    rig.send(CLIENT, 5000, 1);
    rig.settle_only(&[CLIENT]);
}

scenarios! {
    limits(rig) {
        let (provider, info) = (&rig.sides[CLIENT], rig.sides[CLIENT].info());
        let sizes = (info.limits.connect_data, info.limits.inject_size, info.limits.parts);
        let traits = (provider.dialect(), provider.quirks(), info.capabilities);
        let by_offset = rig.page(Access::REMOTE, true).address == 0;
        rig.say(format!("{sizes:?} {traits:?}, by offset: {by_offset}"));
        rig.settle();
    }
    port_in_use(rig) {
        let address = rig.listen();
        let error = rig.sides[SERVER].listen(HandleId::new(1, 3), &address.into()).unwrap_err();
        rig.say(format!("{:?} {:?}", error.kind(), error.raw()));
        rig.settle();
    }
    no_listener(rig) {
        let address = rig.listen();
        rig.sides[SERVER].close_listener(LISTENER);
        rig.dial(address);
    }
    rejected_with_data(rig) {
        let address = rig.listen();
        rig.dial(address);
        rig.sides[SERVER].reject(rig.request.unwrap(), b"full").unwrap();
        rig.settle();
    }
    message_longer_than_buffer(rig) {
        rig.connect();
        rig.receive(SERVER, 100, RECEIVE);
        rig.receive(SERVER, 100, RECEIVE + 1);
        rig.send(CLIENT, 5000, 1);
        rig.settle();
        rig.send(CLIENT, 10, 2);
        rig.settle();
    }
    send_before_receive(rig) {
        rig.connect();
        rig.send(CLIENT, 5000, 1);
        rig.settle();
        rig.receive(SERVER, 5000, RECEIVE);
        rig.settle();
    }
    empty_message(rig) {
        rig.connect();
        rig.receive(SERVER, 100, RECEIVE);
        rig.send(CLIENT, 0, 1);
        rig.settle();
    }
    sleep_while_a_message_waits(rig) {
        rig.connect();
        rig.send(CLIENT, 5000, 1);
        rig.settle();
        let may_sleep = rig.sides[SERVER].try_wait() && !rig.sides[SERVER].sleeper().is_signalled();
        rig.transcript.push(vec![format!("may sleep: {may_sleep}")]);
    }
    close_with_receives_posted(rig) {
        rig.connect();
        rig.receive(SERVER, 100, RECEIVE);
        rig.receive(CLIENT, 100, RECEIVE);
        rig.close(CLIENT);
        rig.settle();
        rig.send(SERVER, 5000, 1);
        rig.settle();
    }
    send_then_close(rig) {
        rig.connect();
        rig.send(CLIENT, 5000, 1);
        rig.settle();
        rig.close(CLIENT);
        rig.settle();
        rig.receive(SERVER, 5000, RECEIVE);
        rig.settle();
    }
    close_with_an_unread_completion(rig) {
        receive_without_polling(rig);
        rig.close(SERVER);
        rig.settle_only(&[SERVER]);
    }
    disconnect_with_an_unread_completion(rig) {
        receive_without_polling(rig);
        rig.disconnect(SERVER);
        rig.settle();
    }
    fence_waits_for_the_receiver(rig) {
        rig.connect();
        rig.send(CLIENT, 5000, 1);
        rig.fence(CLIENT, 2);
        rig.settle();
        rig.receive(SERVER, 5000, RECEIVE);
        rig.settle();
    }
    answer_behind_a_waiting_message(rig) {
        rig.connect();
        rig.send(SERVER, 8, 1);
        rig.settle();
        rig.fence(CLIENT, 2);
        rig.settle();
        rig.receive(CLIENT, 100, RECEIVE);
        rig.settle();
    }
    good_write(rig) {
        let page = rig.page(Access::REMOTE, true);
        write_and_look(rig, page);
    }
    write_with_bad_key(rig) {
        let page = rig.page(Access::REMOTE, true);
        write_and_look(rig, RemoteAddress::new(page.key + 0x1234, page.address));
    }
    write_past_the_end(rig) {
        let page = rig.page(Access::REMOTE, true);
        write_and_look(rig, RemoteAddress::new(page.key, page.address + 1));
    }
    write_after_deregistration(rig) {
        let page = rig.page(Access::REMOTE, false);
        write_and_look(rig, page);
    }
    write_without_the_right(rig) {
        let page = rig.page(Access::REMOTE_READ, true);
        write_and_look(rig, page);
    }
    write_with_notification(rig) {
        let page = rig.page(Access::REMOTE, true);
        rig.connect();
        rig.write(page, Some(7));
        rig.settle();
        rig.receive(SERVER, 100, RECEIVE);
        rig.settle();
        rig.show_memory();
    }
    good_read(rig) {
        let page = rig.page(Access::REMOTE, true);
        rig.connect();
        rig.read(page);
        rig.settle();
        rig.show_memory();
    }
    read_without_the_right(rig) {
        let page = rig.page(Access::REMOTE_WRITE, true);
        rig.connect();
        rig.read(page);
        rig.settle();
        rig.show_memory();
    }
}
