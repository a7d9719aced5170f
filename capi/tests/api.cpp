// The C and C++ API as its users meet it, mistakes included. scripts/check-capi runs this under the sanitizers.

#include <evfab.hpp>
#include <gtest/gtest.h>
#include <poll.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

namespace {

using namespace std::chrono_literals;
using namespace evfab;
namespace fs = std::filesystem;

std::string last_message() { return evfab_error_message(evfab_last_error()); }

#define EXPECT_HAS(text, part) EXPECT_NE(std::string(text).find(part), std::string::npos) << (text)

template <typename Code>
Error error_of(Code code) {
    try {
        code();
    } catch (const Error &error) {
        return error;
    }
    throw std::logic_error("it did not fail");
}

// Runs `program` on the one node `host` of a new simulation.
void on_host(std::function<void()> program) {
    Simulation simulation(1);
    simulation.add_node("host");
    simulation.spawn("host", std::move(program));
    simulation.run();
}

// Both ends of a channel on one transport.
struct Pair {
    explicit Pair(const evfab_options &options = defaults<evfab_options>()) : transport(Transport::open(options)) {
        auto acceptor = transport.listen(std::string(transport.info().local_ip) + ":0");
        near = transport.connect(acceptor.address(), {1, "hello"});
        far = acceptor.accept(std::move(next(EVFAB_EVENT_REQUEST).request), {2, "welcome"});
        next(EVFAB_EVENT_CONNECTED);
        next(EVFAB_EVENT_CONNECTED);
    }

    // The oldest event of this kind.
    Event next(evfab_event_kind kind) {
        for (std::vector<Event> events;; std::move(events.begin(), events.end(), std::back_inserter(backlog))) {
            const auto found = std::find_if(backlog.begin(), backlog.end(), [&](auto &it) { return it.kind == kind; });
            if (found != backlog.end()) {
                Event event = std::move(*found);
                backlog.erase(found);
                return event;
            }
            if (!transport.next_events(events, 20s))
                throw std::runtime_error("no event of kind " + std::to_string(kind));
        }
    }

    Buffer message(std::string_view text) {
        Buffer buffer = pool.take();
        buffer.assign(text);
        return buffer;
    }

    Transport transport;
    Pool pool = transport.pool(8, 1000);
    std::list<Event> backlog;
    Channel near, far;
};

evfab_options tcp() {
    auto options = defaults<evfab_options>();
    options.provider = "tcp";
    return options;
}

// Runs `test` on the simulator and on tcp.
void on_both(const std::function<void(Pair &)> &test) {
    on_host([&] {
        Pair pair;
        test(pair);
    });
    Pair pair(tcp());
    test(pair);
}

TEST(Transport, AMessageComesWithItsContextAndToken) {
    on_both([](Pair &pair) {
        EXPECT_EQ(pair.near.peer_data() + pair.far.peer_data(), "welcomehello");
        pair.far.receive(pair.pool.take(), 7);
        pair.near.send(pair.message("event 1"), 8);
        const Event received = pair.next(EVFAB_EVENT_RECEIVED), sent = pair.next(EVFAB_EVENT_SENT);
        EXPECT_EQ(std::tuple(received.context, received.token, received.buffer.text()), std::tuple(2u, 7u, "event 1"));
        EXPECT_EQ(std::tuple(sent.context, sent.token, pair.near.counters().bytes_sent), std::tuple(1u, 8u, 7u));
        EXPECT_EQ(pair.pool.available(), 6u);
    });
}

TEST(Transport, PartsAndRmaUseTheCallersMemory) {
    on_both([](Pair &pair) {
        const auto bytes = std::make_shared<std::string>("...ring.......");
        const std::uint64_t all = EVFAB_ACCESS_SEND | EVFAB_ACCESS_REMOTE_READ | EVFAB_ACCESS_REMOTE_WRITE;
        Region ring = pair.transport.register_memory(bytes->data(), bytes->size(), all, bytes);
        pair.far.receive_from(pair.pool);
        pair.near.send(std::move(Parts(ring.part(3, 2)).add(pair.message("-")).add(ring.part(5, 2))));
        EXPECT_EQ(pair.next(EVFAB_EVENT_RECEIVED).buffer.text(), "ri-ng");
        EXPECT_EQ(pair.next(EVFAB_EVENT_SENT).buffer.text(), "-");

        const RemoteHandle target =
            decode_handles(encode_handles({pair.far.handle_for_peer(ring), ring.handle()})).at(0);
        pair.near.write(pair.message("new"), target, 8, 41);
        EXPECT_EQ(pair.next(EVFAB_EVENT_NOTIFIED).token, 41u);
        pair.next(EVFAB_EVENT_WRITTEN).check();
        pair.near.read(pair.message("????????"), target, 3);
        EXPECT_EQ(pair.next(EVFAB_EVENT_READ).buffer.text(), "ring.new");
        EXPECT_EQ(error_of([&] { pair.near.write(pair.message("new"), target, 12); }).code(), EVFAB_REMOTE_ACCESS);
        EXPECT_EQ(error_of([&] { pair.near.send(ring.part(10, SIZE_MAX)); }).code(), EVFAB_INVALID_INPUT);

        std::move(ring).deregister(5);
        EXPECT_EQ(pair.next(EVFAB_EVENT_DEREGISTERED).context, 5u);
        pair.near.abort();
        pair.next(EVFAB_EVENT_CLOSED);
        pair.next(EVFAB_EVENT_CLOSED);
        EXPECT_EQ(bytes.use_count(), 1);
    });
}

TEST(Transport, AnErrorHasACodeAMessageAndARemedy) {
    on_host([] {
        Pair pair;
        const Channel channel = pair.transport.connect("host:9");
        const Error error = *pair.next(EVFAB_EVENT_CLOSED).error;
        EXPECT_EQ(std::pair(error.code(), error.is_retryable()), std::pair(EVFAB_REFUSED, true));
        EXPECT_HAS(error.what(), "10.0.0.1:9");
        EXPECT_HAS(error.remedy(), "Start the listener");
        EXPECT_EQ(error_of([&] { pair.transport.connect("no port"); }).code(), EVFAB_INVALID_INPUT);
    });
    EXPECT_EQ(error_of([] { Transport::open("no-such-provider"); }).code(), EVFAB_UNAVAILABLE);
}

TEST(Transport, AFullQueueLeavesTheBufferAndEventsWaitForRoomInTheArray) {
    on_host([] {
        auto options = defaults<evfab_options>();
        options.receive_depth = 3;
        Pair pair(options);
        for (int token = 0; token < 3; token++) pair.far.receive(pair.pool.take(), token);
        Buffer extra = pair.pool.take();
        EXPECT_FALSE(pair.far.try_receive(extra));
        EXPECT_EQ(extra.capacity(), 1000u);
        pair.far.abort();

        // An event of a later release, which is longer.
        struct {
            evfab_event known;
            std::uint64_t unknown;
        } events[2];
        std::memset(events, 0xff, sizeof events);
        ASSERT_EQ(evfab_poll_sized(pair.transport.get(), &events[0].known, 2, sizeof events[0]), 2);
        EXPECT_EQ(std::tuple(events[1].known.token, events[1].known.status, events[1].unknown),
                  std::tuple(1u, EVFAB_CANCELLED, 0u));
        for (auto &event : events) evfab_buffer_release(event.known.buffer);
        EXPECT_FALSE(pair.transport.prepare_wait());
        pair.far.set_context(9);
        const Event third = pair.next(EVFAB_EVENT_RECEIVED);
        EXPECT_EQ(std::pair(third.token, third.context), (std::pair<std::uint64_t, std::uint64_t>(2, 9)));
    });
}

TEST(Transport, TheWaitDescriptorCoversTimersAndWakers) {
    auto transport = Transport::open(tcp());
    std::vector<Event> events;
    const auto sleep_on_it = [&] {
        while (!transport.prepare_wait() && !transport.poll(events)) {}
        pollfd watched{transport.wait_fd(), POLLIN, 0};
        return !events.empty() || poll(&watched, 1, 20'000) == 1;
    };
    EXPECT_TRUE(transport.cancel_timer(transport.set_timer(transport.now() + 1ms, 1)));
    transport.set_timer(transport.now() + 5ms, 2);
    while (events.empty() && !transport.poll(events)) ASSERT_TRUE(sleep_on_it());
    EXPECT_EQ(std::pair(events.at(0).kind, events.at(0).context),
              (std::pair<evfab_event_kind, std::uint64_t>(EVFAB_EVENT_TIMER, 2)));

    while (!transport.prepare_wait()) transport.poll(events);
    std::thread([waker = transport.waker()] { waker.wake(); }).join();
    pollfd watched{transport.wait_fd(), POLLIN, 0};
    EXPECT_EQ(poll(&watched, 1, 20'000), 1);
    on_host([] { EXPECT_EQ(error_of([] { Transport::open().wait_fd(); }).code(), EVFAB_UNSUPPORTED); });
}

TEST(Mistakes, ABufferThatIsPostedOrReleasedTwiceIsRefused) {
    on_both([](Pair &pair) {
        evfab_buffer *buffer = evfab_pool_take(pair.pool.get());
        EXPECT_EQ(evfab_send(pair.near.get(), buffer, 1001, 0), EVFAB_TOO_LONG);
        const evfab_part twice[] = {{buffer, nullptr, 0, 1}, {buffer, nullptr, 0, 1}};
        EXPECT_EQ(evfab_send_parts(pair.near.get(), twice, 2, 0), EVFAB_INVALID_INPUT);
        EXPECT_EQ(evfab_receive(pair.far.get(), buffer, 0), EVFAB_OK);
        EXPECT_EQ(evfab_send(pair.near.get(), buffer, 1, 0), EVFAB_NOT_YOURS);
        EXPECT_EQ(evfab_receive(pair.far.get(), buffer, 0), EVFAB_NOT_YOURS);
        EXPECT_EQ(evfab_buffer_release(buffer), EVFAB_NOT_YOURS);
        EXPECT_EQ(evfab_buffer_data(buffer), nullptr);
        buffer = evfab_pool_take(pair.pool.get());
        EXPECT_EQ(evfab_buffer_release(buffer), EVFAB_OK);
        EXPECT_EQ(evfab_buffer_release(buffer), EVFAB_NOT_YOURS);
        EXPECT_EQ(pair.pool.available(), 7u);
    });
}

TEST(Mistakes, AnotherThreadGetsAnErrorButMayUseBuffers) {
    Pair pair(tcp());
    std::thread([&] {
        evfab_event event;
        const Buffer buffer = pair.pool.take();
        EXPECT_EQ(evfab_poll(pair.transport.get(), &event, 1), EVFAB_WRONG_THREAD);
        EXPECT_EQ(evfab_send(pair.near.get(), buffer.get(), 1, 0), EVFAB_WRONG_THREAD);
        EXPECT_EQ(evfab_channel_free(pair.near.get()), EVFAB_WRONG_THREAD);
        EXPECT_EQ(evfab_transport_free(pair.transport.get()), EVFAB_WRONG_THREAD);
    }).join();
    EXPECT_EQ(pair.pool.available(), 8u);
}

TEST(Mistakes, ObjectsCanBeFreedInAnyOrder) {
    for (int order[] = {0, 1, 2, 3}; std::next_permutation(order, order + 4);) {
        on_host([&] {
            Pair pair;
            Buffer held = pair.message("still here");
            pair.far.receive_from(pair.pool);
            pair.near.send(pair.message("in flight"));
            const std::function<void()> frees[] = {[&] { pair.transport.reset(); }, [&] { pair.pool.reset(); },
                                                   [&] { pair.near.reset(); }, [&] { pair.far.reset(); }};
            for (const int which : order) frees[which]();
            EXPECT_EQ(held.text(), "still here");
        });
    }
}

TEST(Mistakes, StructsOfOtherReleasesWorkOrAreRefused) {
    on_host([] {
        evfab_transport *transport = nullptr;
        evfab_options unset{};
        EXPECT_EQ(evfab_open(&unset, &transport), EVFAB_INVALID_INPUT);
        EXPECT_HAS(last_message(), "EVFAB_INIT");
        struct {
            evfab_options known;
            std::uint64_t unknown;
        } newer{{}, 1};
        newer.known.struct_size = sizeof newer;
        EXPECT_EQ(evfab_open(&newer.known, &transport), EVFAB_UNSUPPORTED);
        newer.unknown = 0;
        newer.known.send_depth = 5;
        EXPECT_EQ(Transport::open(newer.known).info().send_depth, 5u);
        newer.known.struct_size = offsetof(evfab_options, send_depth);
        const auto older = Transport::open(newer.known);
        EXPECT_EQ(older.info().send_depth, 128u);

        struct {
            evfab_sink_callbacks known;
            std::uint64_t unknown;
        } sink{{}, 1};
        sink.known.struct_size = sizeof sink;
        sink.known.user = &sink.unknown;
        sink.known.destroy = [](void *user) { ++*static_cast<std::uint64_t *>(user); };
        evfab_sink *made = nullptr;
        EXPECT_EQ(evfab_sink_new(&sink.known, &made), EVFAB_UNSUPPORTED);
        EXPECT_EQ(sink.unknown, 2u);

        evfab_info info{};
        info.struct_size = offsetof(evfab_info, device);
        EXPECT_EQ(evfab_transport_info(older.get(), &info), EVFAB_OK);
        EXPECT_TRUE(info.backend && !info.device);
    });
}

TEST(Simulator, ACrashKillsAProgramAndARestartRunsItAgain) {
    Simulation simulation(1);
    std::vector<std::string> log;
    simulation.add_node("host");
    simulation.inject("crash node=host at=5ms for=1ms");
    simulation.spawn("host", [&] {
        const auto transport = Transport::open();
        log.push_back("starts at " + std::to_string(transport.now() / 1ms));
        try {
            sleep(10ms);
        } catch (const Error &error) {
            log.push_back(error.code() == EVFAB_KILLED ? "killed" : error.what());
            throw;
        }
    }, EVFAB_PROGRAM_RESTARTS);
    simulation.run();
    EXPECT_EQ(log, (std::vector<std::string>{"starts at 0", "killed", "starts at 6"}));
    EXPECT_HAS(simulation.plan(), "crash node=host");
    EXPECT_EQ(simulation.now(), 16ms);
}

TEST(Simulator, ProgramsThatOnlyPollStillTakeTurns) {
    Simulation simulation(1);
    bool has_fired = false;
    simulation.add_node("a");
    simulation.add_node("b");
    simulation.spawn("a", [&] {
        auto transport = Transport::open();
        for (std::vector<Event> events; !has_fired;) transport.poll(events);
    });
    simulation.spawn("a", [&] { while (!has_fired) sleep(0ns); });
    simulation.spawn("a", [&] { for (auto transport = Transport::open(); !has_fired;) transport.wait(0ns); });
    simulation.spawn("b", [&] {
        thread_local struct Last {
            ~Last() { EXPECT_EQ(evfab_sleep(1), EVFAB_KILLED); }
        } last;
        sleep(1s);
        has_fired = true;
    });
    simulation.run();
    EXPECT_GE(simulation.now(), 1s);
}

TEST(Simulator, ADeadlockIsAnErrorThatNamesTheProgramAndPrintsNothing) {
    Simulation simulation(1);
    simulation.add_node("host");
    simulation.spawn("host", [] { sleep(forever); });
    testing::internal::CaptureStderr();
    EXPECT_HAS(error_of([&] { simulation.run(); }).what(), "host: a program has not returned");
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST(Simulator, FailuresDeadlocksAndLeaksEndATestWithTheirCause) {
    const auto report = [](std::function<void()> program) {
        auto options = defaults<evfab_sweep_options>();
        options.flags = EVFAB_SWEEP_QUIET;
        return Simulation::sweep(options, [&](Simulation &simulation) {
            simulation.add_node("host");
            simulation.spawn("host", program);
            simulation.run();
        }).value().report;
    };
    EXPECT_HAS(report([] { throw 7; }), "a program on host failed");
    EXPECT_HAS(report([] { Pair().transport.wait(), sleep(forever); }), "deadlock");
    EXPECT_HAS(report([] { for (;;) sleep(100s); }), "time limit");
    std::vector<Pool> kept;
    EXPECT_HAS(report([&] { kept.push_back(Transport::open().pool(1, 1)); }), "leak");

    Simulation simulation(1);
    simulation.add_node("host");
    EXPECT_HAS(error_of([&] { simulation.add_node("host"); }).what(), "already");
    EXPECT_HAS(error_of([&] { simulation.inject("crash node=host at=1ms\nfire node=host"); }).what(), "line 2");
    EXPECT_HAS(error_of([&] { simulation.chaos(1ms, "fire"); }).what(), "power-loss");
    simulation.spawn("host", [&] { simulation.run(); });
    EXPECT_HAS(error_of([&] { simulation.run(); }).what(), "cannot run");
}

struct Folder {
    ~Folder() { fs::remove_all(path); }
    fs::path path = fs::temp_directory_path() / ("evfab-api-" + std::to_string(getpid()));
};

TEST(Simulator, APlanReplaysARunWithItsTimeline) {
    const Folder folder;
    fs::create_directory(folder.path);
    const std::string plan = folder.path / "run.plan", timeline = folder.path / "run.json";
    const auto run = [](Simulation &simulation) {
        simulation.add_node("host");
        simulation.chaos(1ms, "busy late-completion slow-node");
        simulation.spawn("host", [] { Pair(); });
        simulation.run();
        return simulation.trace_hash();
    };
    Simulation first(5);
    const std::uint64_t hash = run(first);
    std::ofstream(plan) << first.plan();
    EXPECT_HAS(error_of([&] { first.write_timeline(timeline); }).what(), "EVFAB_SIM_TIMELINE");
    auto options = defaults<evfab_sim_options>();
    options.replay = plan.c_str();
    options.flags = EVFAB_SIM_TIMELINE;
    Simulation again(options);
    EXPECT_EQ(run(again), hash);
    again.write_timeline(timeline);
    EXPECT_GT(fs::file_size(timeline), 100u);
}

Config alone(std::uint64_t events) {
    auto options = defaults<evfab_run_options>();
    options.end_id = events;
    options.block_events = 10;
    return Config::of({{"host:7000"}}, options);
}

// Appends each event's id and payload.
Sink collect(std::string &text) {
    return Sink::of([&](Block block) {
        for (const BuiltEvent event : block) {
            text += std::to_string(event.id) + ":";
            for (const auto &fragment : event.fragments)
                text.append(static_cast<const char *>(fragment.payload), fragment.len);
        }
    });
}

TEST(Builder, WhatACallbackThrowsIsTheRunsError) {
    on_host([] {
        std::string text;
        Node failing_source(Transport::open(), alone(100), 0,
                            Source::of([](Packer &) { throw std::runtime_error("no beam"); }), collect(text));
        EXPECT_HAS(error_of([&] { failing_source.run(); }).what(), "the source failed: no beam");
        failing_source.reset();
        Node failing_sink(Transport::open(), alone(100), 0, Source::generator(8),
                          Sink::of([](Block) { throw std::runtime_error("no tape"); }));
        EXPECT_HAS(error_of([&] { failing_sink.run(); }).what(), "the sink failed: no tape");
        EXPECT_EQ(failing_sink.stats().events_built, 0u);
        EXPECT_GE(failing_sink.stats().fragments_lost, 10u);
    });
}

TEST(Builder, ANodeGuardsItsTransportAndItself) {
    on_host([] {
        auto transport = Transport::open();
        std::vector<Event> events;
        EXPECT_HAS(error_of([&] { Node(transport, alone(1), 0, {}, {}); }).what(), "NULL");
        std::optional<Node> node;
        node.emplace(transport, alone(1), 0, Source::generator(8), Sink::of([&](Block) {
            EXPECT_EQ(evfab_node_free(node->get()), EVFAB_INVALID_INPUT);
            EXPECT_EQ(evfab_node_step(node->get()), EVFAB_INVALID_INPUT);
        }));
        EXPECT_HAS(error_of([&] { transport.poll(events); }).what(), "a node has the transport");
        for (int step; (step = node->step()) != EVFAB_STEP_FINISHED;) {
            if (step == EVFAB_STEP_IDLE) transport.wait();
        }
        EXPECT_EQ(node->stats().events_built, 1u);
        node.reset();
        EXPECT_HAS(error_of([&] { transport.poll(events); }).what(), "a node has the transport");
    });
}

TEST(Builder, ARingIsSentInPlaceAndRunFilesReplayIt) {
    const Folder folder;
    std::string built, replayed;
    on_host([&] {
        auto transport = Transport::open();
        const Region region = transport.allocate(7, EVFAB_ACCESS_SEND);
        std::memcpy(region.data(), "abcdefg", 7);
        Ring ring = Ring::over(region, 0, 7, 4);
        const Config config = alone(0);
        std::uint64_t id = 5;
        auto source = Source::of([&](Packer &packer) {
            if (id > 80) return packer.end();
            EXPECT_EQ(evfab_packer_attach(packer.get(), UINT64_MAX, ring.get(), 2, 1), EVFAB_INVALID_INPUT);
            if (packer.try_attach(id, ring, 2, 1)) id *= 2;
        });
        Node(transport, config, 0, std::move(source), Sink::tee(collect(built), Sink::files(config, 0, folder.path)))
            .run();
        EXPECT_EQ(ring.free_position(), 10u);

        const Recording recording(folder.path);
        Node(Transport::open(), recording.apply_to(Config::of({{"host:7001"}})), 0, recording.replay(0),
             collect(replayed))
            .run();
    });
    EXPECT_EQ(built, "5:abc10:cde20:efg40:gab80:bcd");
    EXPECT_EQ(replayed, built);
    Source outside = Recording(folder.path).replay(0);
    const auto use_it = [&] { Node(Transport::open(), alone(0), 0, std::move(outside), collect(replayed)); };
    EXPECT_HAS(error_of([&] { on_host(use_it); }).what(), "made outside the simulation");

    const fs::path file = fs::directory_iterator(folder.path)->path();
    fs::resize_file(file, fs::file_size(file) - 3);
    Recording cut(folder.path);
    for (int block = 0; block < 5; block++) EXPECT_EQ(cut.next()[0].id, 5u << block);
    EXPECT_EQ(error_of([&] { cut.next(); }).code(), EVFAB_DAMAGED);
    EXPECT_FALSE(cut.next());
}

TEST(Builder, RunsFollowEachOtherOnTheSameLinks) {
    on_host([] {
        std::vector<std::uint64_t> runs;
        auto options = defaults<evfab_node_options>();
        options.flags = EVFAB_NODE_KEEP_LINKS;
        const Config config = Config::parse("events = 3\n[[node]]\nname = \"only\"\naddress = \"host:7000\"");
        Node node(Transport::open(), config, config.rank_named("only"), Source::generator(8),
                  Sink::of([&](Block block) { runs.push_back(block.run_number()); }), options);
        node.start_run(41);
        while (const auto number = node.next_run()) {
            node.run();
            *number == 41 ? node.start_run(42) : node.close();
        }
        EXPECT_EQ(runs, (std::vector<std::uint64_t>{41, 42}));
    });
    EXPECT_HAS(error_of([] { Config::parse("credit = 4"); }).what(), "did you mean credits");
}

TEST(Builder, AProducerFeedsAndAWorkerThatThrowsLosesItsBlock) {
    const std::string name = "api-" + std::to_string(getpid());
    evfab_stats stats{};
    std::thread builder([&] {
        auto transport = Transport::open(tcp());
        auto options = defaults<evfab_run_options>();
        options.block_events = 10;
        const Config config = Config::of({{"127.0.0.1:0"}}, options);
        Node node(transport, config, 0, Source::producers(transport, config, 0, name), Sink::publish(config, 0, name));
        node.run();
        stats = node.stats();
    });
    std::thread producer([&] {
        Producer own(name, 0, 30s);
        for (std::uint64_t id = 0; id < 23; id++) own.push(id, &id, sizeof id);
        std::move(own).finish();
    });
    Consumer consumer(name, 30s);
    std::size_t lost = 0, consumed = 0;
    try {
        const Block block = consumer.next();
        lost = block.size();
        throw std::runtime_error("a bug");
    } catch (const std::runtime_error &) {
        while (const Block block = consumer.next()) consumed += block.size();
    }
    producer.join();
    builder.join();
    EXPECT_EQ(std::tuple(stats.lost_abandoned, stats.events_built, lost + consumed), std::tuple(lost, consumed, 23u));
    EXPECT_GT(lost, 0u);
}

}  // namespace
