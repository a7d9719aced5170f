// A small application. A reporter sends numbered entries to a log, which must get each exactly once, also when
// the channel breaks. Nothing here knows of the simulator.
#pragma once

#include <evfab.hpp>

namespace run_log {

using namespace std::chrono_literals;

constexpr std::size_t entry_size = 512;

enum class Resume {
    // Right: the log says in its accept data how many entries it has.
    where_the_log_is,
    // The planted bug: a send that has completed may not have arrived, and one that has failed may have.
    after_the_last_completion,
};

// Appends entries to `log` for as long as it runs.
[[noreturn]] inline void keep(const std::string &address, std::vector<std::uint32_t> &log) {
    auto transport = evfab::Transport::open();
    auto acceptor = transport.listen(address);
    const auto pool = transport.pool(16, entry_size);
    evfab::Channel channel;
    std::uint64_t current = 0;
    for (std::vector<evfab::Event> events;;) {
        transport.next_events(events);
        for (evfab::Event &event : events) {
            if (event.kind == EVFAB_EVENT_REQUEST) {
                // What still comes on the old channel is ignored, and so is sent again.
                channel = acceptor.accept(std::move(event.request), {++current, std::to_string(log.size())});
                channel.receive_from(pool, 8);
            } else if (event.kind == EVFAB_EVENT_RECEIVED && event.context == current && !event.error) {
                std::memcpy(&log.emplace_back(), event.buffer.data(), sizeof log.back());
            }
        }
    }
}

// Sends from `next` on over one channel. Returns whether its close has confirmed them all.
inline bool send_from(evfab::Transport &transport, const std::string &address, Resume resume, std::uint32_t &next,
                      std::uint32_t count) {
    const auto pool = transport.pool(4, entry_size);
    auto channel = transport.connect(address, {0, "", 10s, 10ms});
    bool is_open = false;
    std::uint32_t posted = 0;
    for (std::vector<evfab::Event> events;;) {
        transport.next_events(events);
        for (evfab::Event &event : events) {
            if (event.kind == EVFAB_EVENT_CLOSED) return !event.error;
            if (event.kind == EVFAB_EVENT_SENT && !event.error) next++;
            if (event.kind == EVFAB_EVENT_CONNECTED) {
                if (resume == Resume::where_the_log_is)
                    next = static_cast<std::uint32_t>(std::stoul(channel.peer_data()));
                posted = next;
                is_open = true;
            }
            if (event.error) is_open = false;
        }
        events.clear();
        try {
            for (evfab::Buffer buffer; is_open && posted < count && (buffer = pool.try_take()); posted++) {
                buffer.resize(entry_size);
                std::memcpy(buffer.data(), &posted, sizeof posted);
                if (!channel.try_send(buffer)) break;
            }
        } catch (const evfab::Error &) {
            // The channel has failed, and its last event follows.
            is_open = false;
        }
        if (is_open && posted == count) channel.close(1s);
    }
}

// Sends the entries from 0 up to `count`, over as many channels as it takes.
inline void report(const std::string &address, std::uint32_t count, Resume resume) {
    auto transport = evfab::Transport::open();
    for (std::uint32_t next = 0; !send_from(transport, address, resume, next, count);) evfab::sleep(100us);
}

}  // namespace run_log
