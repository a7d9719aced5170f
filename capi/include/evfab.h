// evfab: an RDMA transport for event builders, over libfabric or a deterministic simulator.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
// These rules hold for every function, unless its own comment says otherwise.
//
// Errors     A function that can fail returns EVFAB_OK, which is 0, or a negative code. evfab_last_error()
//            then has the message. A null pointer where one is needed is EVFAB_INVALID_INPUT, and a
//            function that returns a value gives 0 or NULL for one.
// Ownership  What a function writes to `out` is yours, until you give it to the function that its comment
//            names. After an error `out` is NULL. Objects can be freed in any order, and freeing NULL does
//            nothing. All other arguments are only borrowed for the call.
// Threads    A transport, with its channels, acceptors and node, belongs to the thread that opened it, and
//            other threads get EVFAB_WRONG_THREAD. Any thread can use the other objects, one at a time, and
//            several at a time where a comment says so. `const` says nothing about threads.
// Structs    A struct that begins with `struct_size` can grow. Make it with EVFAB_INIT, which sets that and
//            gives every other field its default, 0. A null pointer for options means all defaults. The
//            other structs never change, except for evfab_event, whose size evfab_poll passes.
// Callbacks  An exception that leaves one ends the process, and they must not longjmp. To fail, return
//            evfab_fail("why").
// Times      They are nanoseconds. A point in time is on the transport's clock, as from evfab_now.


#ifndef EVFAB_H
#define EVFAB_H

// cbindgen writes this file from capi/src. After a change there: EVFAB_WRITE_HEADER=1 cargo test -p evfab-capi

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A struct of this type with its size and all defaults: evfab_options options = EVFAB_INIT(evfab_options);
#ifdef __cplusplus
#define EVFAB_INIT(type) ([] { type value{}; value.struct_size = sizeof value; return value; }())
#else
#define EVFAB_INIT(type) { .struct_size = sizeof(type) }
#endif

// Makes progress, and never blocks. Writes up to `capacity` events to the array `events`, and returns how
// many, or a negative code. See evfab_poll_sized.
#define evfab_poll(transport, events, capacity) evfab_poll_sized(transport, events, capacity, sizeof(evfab_event))

// A timeout or a time that never comes.
#define EVFAB_FOREVER UINT64_MAX

// For a thread that never sleeps, which is faster on tcp. Sleeping then goes in short steps.
#define EVFAB_OPEN_BUSY_POLL 1

// Withholds RMA, so that no memory can be opened to peers.
#define EVFAB_OPEN_NO_RMA 2

// RMA reads and writes.
#define EVFAB_CAN_RMA 1

// evfab_wait_fd gives a descriptor. The simulator has none.
#define EVFAB_CAN_WAIT_FD 2

// The provider itself ends a sleep. Without this, an event can be up to 10 ms late.
#define EVFAB_CAN_WAKE 4

// A receiver that posts no receives stalls its sender.
#define EVFAB_CAN_BACK_PRESSURE 8

// The data of a rejection reaches the connecting side.
#define EVFAB_CAN_REJECT_DATA 16

// A rejection without data is told apart from a port with no listener.
#define EVFAB_CAN_EMPTY_REJECT 32

// EVFAB_EVENT_DEREGISTERED also waits for every RMA that had begun.
#define EVFAB_CAN_FINAL_DEREGISTRATION 64

// As the source of sends and writes.
#define EVFAB_ACCESS_SEND 1

// As the destination of receives and reads.
#define EVFAB_ACCESS_RECEIVE 2

// By a peer's reads.
#define EVFAB_ACCESS_REMOTE_READ 4

// By a peer's writes.
#define EVFAB_ACCESS_REMOTE_WRITE 8

// The event has a sound fragment of every source that is not sparse.
#define EVFAB_WHOLE 0

// Some sources are missing.
#define EVFAB_INCOMPLETE 1

// A fragment failed its checks. It is left out, and its source counts as missing.
#define EVFAB_CORRUPT 2

// The rank reads out a source. A rank with no role flag does both.
#define EVFAB_RANK_SOURCE 1

// The rank builds events for a sink.
#define EVFAB_RANK_BUILDER 2

// Events are whole without a fragment of this source.
#define EVFAB_RANK_SPARSE 4

// Sources add a CRC-32 of each payload, and builders check it.
#define EVFAB_RUN_CHECKSUMS 1

// A run in which this node saw a loss ends with EVFAB_LOST.
#define EVFAB_RUN_FAIL_ON_LOSS 2

// Each block goes to the builder whose turn it is, and not to one that has room.
#define EVFAB_RUN_FIXED_ASSIGNMENT 4

// Adds files to those that the folder has of this run, as after a restart, and does not refuse the run.
#define EVFAB_FILES_RESUME 1

// Keeps the links open when a run ends, for evfab_node_next_run. Give it to all nodes.
#define EVFAB_NODE_KEEP_LINKS 1

// There may be more to do at once.
#define EVFAB_STEP_BUSY 0

// Nothing is to do until the transport's wait ends.
#define EVFAB_STEP_IDLE 1

// The run is over on this node.
#define EVFAB_STEP_FINISHED 2

// For a consumer: it gets copies of some blocks, and the run never waits for it. For a publishing sink: it
// serves only such consumers, and drops each block.
#define EVFAB_MONITOR 1

// The source is a live detector, which cannot supply an event again. After a restart its node then rejoins
// without skipping all that it may have sent.
#define EVFAB_SOURCE_LIVE 1

// Records a timeline, for evfab_sim_write_timeline.
#define EVFAB_SIM_TIMELINE 1

// The program starts afresh whenever its node restarts, until it has returned. So a run waits for that restart,
// and is a deadlock if none comes.
#define EVFAB_PROGRAM_RESTARTS 1

// evfab_sim_run does not wait for the program, as for a server that never ends.
#define EVFAB_PROGRAM_BACKGROUND 2

// The sweep does not print its report, which is still the last error's message.
#define EVFAB_SWEEP_QUIET 1

// A listening port.
typedef struct evfab_acceptor evfab_acceptor;

// The events of a range of ids. Several threads can read it at a time, and any can free it.
typedef struct evfab_block evfab_block;

// One buffer of a pool. It is yours from evfab_pool_take, or from its event, until you post or
// release it. Any thread can do that.
typedef struct evfab_buffer evfab_buffer;

// Reliable, ordered messages and RMA to one peer. No call on it blocks.
//
// An operation that is accepted takes its buffer, and ends in exactly one event, which gives the buffer
// back with the token. After an error the buffer is still yours, and nothing was posted.
typedef struct evfab_channel evfab_channel;

// Checked settings of a run. Several threads can use it at a time.
typedef struct evfab_config evfab_config;

// Takes blocks from all builders of this host that publish one name.
typedef struct evfab_consumer evfab_consumer;

// Why something failed. It is always lent, never yours.
typedef struct evfab_error evfab_error;

// One rank of an event builder: a source, a builder or both. A run starts once all nodes are connected.
// After that, nodes may die and come back.
typedef struct evfab_node evfab_node;

// Takes the fragments of one block. A source has it only during its `fill`.
typedef struct evfab_packer evfab_packer;

// Registered buffers of one size. Several threads can use it at a time.
typedef struct evfab_pool evfab_pool;

// Writes fragments into the ring of a source on this host.
typedef struct evfab_producer evfab_producer;

// A run file, or a folder of them, and how far it has been read.
typedef struct evfab_recording evfab_recording;

// Registered memory whose bytes you manage yourself. Several threads can use it at a time.
typedef struct evfab_region evfab_region;

// A peer's wish to connect.
typedef struct evfab_request evfab_request;

// The reading side of a ring that a card or another process fills. Positions count bytes from the start,
// and never wrap. How far the writer has come is for you to know.
typedef struct evfab_ring evfab_ring;

// A simulated cluster. It belongs to the thread that made it, and its programs may use it too, except to run,
// stop or free it. It tests behaviour; its times are not measurements.
typedef struct evfab_sim evfab_sim;

// Takes a node's events, a block at a time and in ascending order.
typedef struct evfab_sink evfab_sink;

// Supplies one node's fragments, by ascending id.
typedef struct evfab_source evfab_source;

// One thread's way into a fabric: its queues, its clock and its registered memory.
typedef struct evfab_transport evfab_transport;

// Ends a sleep. Several threads can use it at a time, also after its transport is gone.
typedef struct evfab_waker evfab_waker;

// EVFAB_OK, or a negative code. Later releases may add codes.
typedef int32_t evfab_status;

// What to open. What is left out, evfab picks.
typedef struct evfab_options {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // libfabric's provider, such as "verbs", "tcp", "tcp:rdm" or "shm".
    const char *provider;
    // A device ("mlx5_0"), a network interface ("ib0") or a local IP address.
    const char *device;
    // The file of libfabric, in place of the system's.
    const char *library;
    // The class of service, such as "dscp:26".
    const char *traffic_class;
    // Sends, writes and reads in flight on one channel. Default 128.
    size_t send_depth;
    // Receives posted on one channel. Default 128.
    size_t receive_depth;
    // Operations in flight on all channels. Default 65,536.
    size_t in_flight;
    // EVFAB_OPEN_ flags.
    uint64_t flags;
} evfab_options;

// What a transport runs on, and its limits. Its strings last as long as the transport.
typedef struct evfab_info {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // Such as "verbs", "tcp" or "sim".
    const char *backend;
    // The device or interface, or "".
    const char *device;
    // The IP address for a run on this host alone.
    const char *local_ip;
    // EVFAB_CAN_ flags.
    uint64_t capabilities;
    // Bytes in one message, read or write.
    size_t message_size;
    // Bytes of connect, accept or reject data.
    size_t connect_data;
    // Parts in one operation.
    size_t parts;
    // Sends, writes and reads in flight on one channel.
    size_t send_depth;
    // Receives posted on one channel.
    size_t receive_depth;
    // Messages up to this size are copied when they are posted.
    size_t inject_size;
} evfab_info;

// What an event reports. Later releases may add kinds, but only for calls that they add.
typedef uint32_t evfab_event_kind;

// Something that has happened. Fields that its kind does not use are 0.
typedef struct evfab_event {
    // What has happened.
    evfab_event_kind kind;
    // Whether it went well. After an operation has failed, its channel closes.
    evfab_status status;
    // What you gave to the channel, the acceptor, the timer or the deregistration.
    uint64_t context;
    // What you gave to the operation.
    uint64_t token;
    // The operation's bytes.
    size_t len;
    // The operation's buffer, also after a failure. It is yours again: post it or release it.
    struct evfab_buffer *buffer;
    // Those of the bytes that are in the buffer. Only an operation of several parts has others.
    size_t buffer_len;
    // It is yours: accept, reject or free it.
    struct evfab_request *request;
    // The details of a failure. It lasts until the next poll.
    const struct evfab_error *error;
} evfab_event;

// Names a timer, to cancel it.
typedef struct evfab_timer {
    // When it fires.
    uint64_t due;
    // Tells timers with the same time apart.
    uint64_t serial;
} evfab_timer;

// One piece of an operation's memory: a buffer, or a range of a region. An operation has at most one
// buffer, which it takes as evfab_send does.
typedef struct evfab_part {
    // A buffer, from its first byte; or NULL.
    struct evfab_buffer *buffer;
    // A region; or NULL.
    const struct evfab_region *region;
    // Where the range begins in the region.
    size_t offset;
    // Its bytes.
    size_t len;
} evfab_part;

// What a peer needs to read or write a region. You can also fill it in for memory that plain libfabric has registered.
typedef struct evfab_remote_handle {
    // The provider's key.
    uint64_t key;
    // What the provider calls the first byte: 0, or its virtual address.
    uint64_t base;
    // The region's bytes.
    uint64_t size;
    // Its remote rights, as EVFAB_ACCESS_ flags.
    uint64_t access;
} evfab_remote_handle;

// How to connect or to accept.
typedef struct evfab_channel_options {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // Comes back in every event of the channel, until its EVFAB_EVENT_CLOSED.
    uint64_t context;
    // What the peer is told: at most the `connect_data` of evfab_info, which is 55 bytes on verbs.
    const void *data;
    // Its bytes.
    size_t data_len;
    // How long it may take, retries included. Default 10 s.
    uint64_t timeout_ns;
    // For connecting: tries again until the timeout, at most this far apart. By default it tries once.
    uint64_t retry_ns;
} evfab_channel_options;

// Traffic. Messages and bytes count operations that ended well.
typedef struct evfab_counters {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // Messages sent.
    uint64_t messages_sent;
    // Messages received.
    uint64_t messages_received;
    // Bytes in the messages sent.
    uint64_t bytes_sent;
    // Bytes in the messages received.
    uint64_t bytes_received;
    // Messages that arrived after evfab_close and found no receive.
    uint64_t messages_discarded;
    // Bytes written to peers.
    uint64_t bytes_written;
    // Bytes read from peers.
    uint64_t bytes_read;
    // Operations that ended with an error.
    uint64_t failed_operations;
    // Operations refused with EVFAB_QUEUE_FULL.
    uint64_t stalls;
    // Sends, writes and reads that have not ended.
    uint64_t sends_in_flight;
    // Receives that have not ended.
    uint64_t receives_posted;
} evfab_counters;

// The memory to register.
typedef struct evfab_region_options {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // Your own memory, at any alignment. For NULL, evfab allocates zeroed memory and frees it.
    void *data;
    // Its bytes.
    size_t len;
    // EVFAB_ACCESS_ flags; at least one.
    uint64_t access;
    // Called once with `user` when nothing can touch your memory any more, also if registering fails
    // for another reason than `struct_size`. That is the place to free it. It runs on any thread, and must
    // not call evfab. Without it, keep the memory until you have freed the transport, and its node if it has one.
    void (*release)(void *user);
    // For `release`.
    void *user;
} evfab_region_options;

// One source's part of an event, where it was received. Its payload may have any alignment.
typedef struct evfab_fragment {
    // The rank that read it.
    size_t source;
    // What that pushed.
    const void *payload;
    // Its bytes.
    size_t len;
} evfab_fragment;

// One event of a block. Its pointers last as long as the block.
typedef struct evfab_built_event {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // Its id.
    uint64_t id;
    // EVFAB_WHOLE, EVFAB_INCOMPLETE or EVFAB_CORRUPT.
    uint64_t integrity;
    // Its sound fragments, by ascending source.
    const struct evfab_fragment *fragments;
    // How many they are.
    size_t fragment_count;
    // The sources that it has no sound fragment of, ascending. Sparse ones are never missing.
    const size_t *missing;
    // How many they are.
    size_t missing_count;
} evfab_built_event;

// One node of a run.
typedef struct evfab_rank {
    // Where it listens, as "host:port".
    const char *address;
    // EVFAB_RANK_ flags.
    uint64_t flags;
    // Its longest fragment with the 24-byte header, or 0 for the run's.
    size_t max_fragment_size;
} evfab_rank;

// The settings of a run, the same on every node. The manual's page on event building explains them.
typedef struct evfab_run_options {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // The nodes, by rank.
    const struct evfab_rank *ranks;
    // How many they are.
    size_t rank_count;
    // Nodes with different values refuse each other.
    uint64_t run_id;
    // The lowest id of a run.
    uint64_t first_id;
    // The run ends before this id. By default it ends when the sources do, or when it is stopped.
    uint64_t end_id;
    // The most events whose fragments share one message. Default 600.
    size_t block_events;
    // How many ids a block covers. Default: as many as `block_events`.
    uint64_t block_span;
    // The longest fragment, with its 24-byte header. Default 240.
    size_t max_fragment_size;
    // Messages that one source may have at one builder or on the way. Default 20.
    size_t credits;
    // The fewest sources with which an event is still delivered. Default: a majority, which two sources
    // take in turns, so that one alone delivers every second block. With 1 it delivers all.
    size_t quorum;
    // How long a fragment waits for its block to fill. Default 100 ms.
    uint64_t flush_after_ns;
    // Silence after which a node counts as dead. Default 3 s.
    uint64_t peer_timeout_ns;
    // How long a builder waits for a living source that supplies nothing. Default 2 s.
    uint64_t source_timeout_ns;
    // How long a node waits with too few others in reach. Default 60 s.
    uint64_t quorum_timeout_ns;
    // How long a sink may refuse a block before its builder leaves the run. Default: for ever.
    uint64_t sink_timeout_ns;
    // EVFAB_RUN_ flags.
    uint64_t flags;
} evfab_run_options;

// How to write run files.
typedef struct evfab_file_options {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // The next file begins before one would pass this many bytes. Default 1 GiB.
    uint64_t file_size;
    // Text to store in each file.
    const char *notes;
    // EVFAB_FILES_ flags.
    uint64_t flags;
} evfab_file_options;

// What only this node needs.
typedef struct evfab_node_options {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // Where it listens, such as "0.0.0.0:7000", if that is not the address that the others connect to.
    const char *listen_at;
    // The number of its first run.
    uint64_t run_number;
    // EVFAB_NODE_ flags.
    uint64_t flags;
} evfab_node_options;

// One node's counts in its current or last run.
typedef struct evfab_stats {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // The number of the run.
    uint64_t run_number;
    // Events that it delivered whole.
    uint64_t events_built;
    // Events that it delivered without some source.
    uint64_t events_incomplete;
    // Events that it delivered with a damaged fragment.
    uint64_t events_corrupt;
    // Fragments that its source supplied.
    uint64_t fragments_read;
    // Fragment bytes that it sent through the transport.
    uint64_t wire_bytes;
    // Fragments that it saw lost. The fields below have them by cause.
    uint64_t fragments_lost;
    // They were at a node, or on a link, that failed. Some of these may have been delivered.
    uint64_t lost_in_flight;
    // Their source had no builder to send them to, or was stopped first.
    uint64_t lost_unsent;
    // Their events had been built without them.
    uint64_t lost_late;
    // Their builder had heard from too few sources.
    uint64_t lost_no_majority;
    // Their sink failed, hung, or was stopped first.
    uint64_t lost_not_taken;
    // They could not be found in a damaged message.
    uint64_t lost_damaged;
    // Their sink or consumer gave them up.
    uint64_t lost_abandoned;
} evfab_stats;

// Answers with a time on the transport's clock: `now`, a later one, or EVFAB_FOREVER. It is asked again then,
// or once `waker` is used. The waker is only lent; see evfab_waker_clone.
typedef uint64_t (*evfab_time_callback)(void *user, uint64_t now, const struct evfab_waker *waker);

// A sink of your own. Its callbacks run on the node's thread, and only `take` is needed. None may block for
// long, as the node then sends no heartbeats: pass blocks to other threads instead.
typedef struct evfab_sink_callbacks {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // The first argument of each.
    void *user;
    // Gets a block, which is then yours to free, also if this fails. A sink that keeps blocks gets fewer. If it
    // fails, the block's events count as lost, and the node leaves the run with that error.
    evfab_status (*take)(void *user, struct evfab_block *block);
    // When it takes the next block. By default, at once.
    evfab_time_callback ready_at;
    // After the last block of a run: when it has finished with all of them. By default, at once.
    evfab_time_callback flushed_at;
    // Called when the node has joined a run, before its first block.
    evfab_status (*start_run)(void *user, uint64_t run_number);
    // Called at the end of each run that it started.
    evfab_status (*end_run)(void *user);
    // Called once when the sink is freed, also if it could not be made from a valid `struct_size`.
    void (*destroy)(void *user);
} evfab_sink_callbacks;

// A source of your own. Its callbacks run on the node's thread, and only `fill` is needed.
typedef struct evfab_source_callbacks {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // The first argument of each.
    void *user;
    // Pushes fragments until the packer wants no more, or none is ready. It must not block. It is called
    // again at once, unless it has called evfab_packer_wait_until or evfab_packer_end. If it fails, the node
    // leaves the run with that error, and what it has pushed is still built.
    evfab_status (*fill)(void *user, struct evfab_packer *packer);
    // Called when the node has joined a run. Ids start anew in each.
    evfab_status (*start_run)(void *user, uint64_t run_number);
    // Called at the end of each run that it started.
    evfab_status (*end_run)(void *user);
    // Called once when the source is freed, also if it could not be made from a valid `struct_size`.
    void (*destroy)(void *user);
    // EVFAB_SOURCE_ flags.
    uint64_t flags;
} evfab_source_callbacks;

// How to make a simulation.
typedef struct evfab_sim_options {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // The same seed gives the same run.
    uint64_t seed;
    // Whose quirks it has: "sim", the harshest and the default, "sim:verbs", "sim:tcp" or "sim:rdm".
    const char *profile;
    // The path of a fault plan to replay. Its seed, its profile and its faults then count, and no others.
    const char *replay;
    // The virtual time after which the run counts as a livelock. Default 10 minutes.
    uint64_t time_limit_ns;
    // EVFAB_SIM_ flags.
    uint64_t flags;
} evfab_sim_options;

// The simulated network: one switch, and a link to each node.
typedef struct evfab_network {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // The one-way delay. Default 2 µs.
    uint64_t latency_ns;
    // The most that the seed adds to that. Default 0.5 µs.
    uint64_t jitter_ns;
    // The rate of each link. Default 100 Gbit/s.
    uint64_t bits_per_second;
} evfab_network;

// What runs on a simulated node, as a process would. It uses evfab as it does on a cluster: evfab_open gives
// it a transport on its node. Any result but EVFAB_OK fails the simulation.
//
// It has a thread, but only one program runs at a time. The others, and virtual time, go on only while it
// polls in vain, waits, sleeps or runs a node. So it must never wait for another program in any other way.
//
// When its node crashes, those calls give EVFAB_KILLED. It must then free what it has and return, with any result.
typedef evfab_status (*evfab_program)(void *user);

// Which runs a sweep makes.
typedef struct evfab_sweep_options {
    // Set by EVFAB_INIT.
    size_t struct_size;
    // The first seed.
    uint64_t first_seed;
    // How many follow, with that. Default 100.
    uint64_t seeds;
    // The profile of every run. By default the seeds take "sim", "sim:verbs" and "sim:tcp" in turn.
    const char *profile;
    // The virtual time after which a run counts as a livelock. Default 10 minutes.
    uint64_t time_limit_ns;
    // EVFAB_SWEEP_ flags.
    uint64_t flags;
} evfab_sweep_options;

// Adds nodes and programs to a new simulation, runs it and checks the outcome. The simulation is only lent.
// It must keep nothing from one call to the next that changes what it does.
typedef evfab_status (*evfab_test)(struct evfab_sim *sim, void *user);

// Success.
#define EVFAB_OK 0

// The queue is full. An EVFAB_EVENT_ROOM follows.
#define EVFAB_QUEUE_FULL -1

// The channel is not connected yet.
#define EVFAB_NOT_CONNECTED -2

// The channel, acceptor, region or transport is closed or closing.
#define EVFAB_CLOSED -3

// The channel closed before the operation ended. Its EVFAB_EVENT_CLOSED has the cause.
#define EVFAB_CANCELLED -4

// This side aborted or freed the channel.
#define EVFAB_ABORTED -5

// The peer closed, aborted or crashed.
#define EVFAB_PEER_CLOSED -6

// Nothing listens at the address.
#define EVFAB_REFUSED -7

// The peer's application turned the connection down, or another node this one.
#define EVFAB_REJECTED -8

// There is no way to the peer.
#define EVFAB_UNREACHABLE -9

// The host name has no address.
#define EVFAB_UNRESOLVED -10

// A deadline passed.
#define EVFAB_TIMED_OUT -11

// Another listener has the address.
#define EVFAB_ADDRESS_IN_USE -12

// The address does not belong to this host or device.
#define EVFAB_ADDRESS_NOT_AVAILABLE -13

// A message was longer than its receive buffer.
#define EVFAB_TRUNCATED -14

// A message, a fragment or connect data is over its limit.
#define EVFAB_TOO_LONG -15

// A wrong key, range or right for remote memory.
#define EVFAB_REMOTE_ACCESS -16

// The memory is unmapped, protected or of a kind that cannot be pinned.
#define EVFAB_BAD_MEMORY -17

// A limit of the host, the device or the transport is reached, or a pool is empty.
#define EVFAB_EXHAUSTED -18

// The operating system does not permit it.
#define EVFAB_PERMISSION_DENIED -19

// An argument or a setting is wrong.
#define EVFAB_INVALID_INPUT -20

// The backend lacks the capability, or the library is older than the header.
#define EVFAB_UNSUPPORTED -21

// libfabric, the provider, the device, or the node that a consumer or producer looks for is missing.
#define EVFAB_UNAVAILABLE -22

// The provider or the device failed in another way.
#define EVFAB_PROVIDER -23

// The object belongs to another thread.
#define EVFAB_WRONG_THREAD -40

// The buffer is posted, or was released. After evfab_pool_free, such a use is no longer detected.
#define EVFAB_NOT_YOURS -41

// evfab has a bug. Free the objects that the call used.
#define EVFAB_PANICKED -42

// A callback, a source, a sink or another process failed.
#define EVFAB_FAILED -43

// The system refused something, such as a file.
#define EVFAB_SYSTEM -44

// The run lost data, and EVFAB_RUN_FAIL_ON_LOSS is set.
#define EVFAB_LOST -60

// Too few nodes were in reach for too long.
#define EVFAB_TOO_FEW_NODES -61

// The packer does not take this fragment now. Offer it in a later call.
#define EVFAB_FULL -62

// The run has passed this id. Drop the fragment; it is counted as lost.
#define EVFAB_LATE -63

// A run file is damaged, or is none.
#define EVFAB_DAMAGED -64

// The process of a node ended without ending its run.
#define EVFAB_NODE_DIED -65

// The source takes no more from its producer.
#define EVFAB_RUN_ENDED -66

// This simulated program's node has crashed, or the simulation has stopped. Free what you have, and return.
#define EVFAB_KILLED -80

// A simulated program or a test failed, or the simulation found a deadlock, a livelock or a leak.
#define EVFAB_TEST_FAILED -81

// A send has ended. Success means that its memory is free again, and not that the peer has the message.
#define EVFAB_EVENT_SENT 1

// A receive has ended. On success its memory holds one message of `len` bytes.
#define EVFAB_EVENT_RECEIVED 2

// A write has ended. On success the data is in the peer's memory.
#define EVFAB_EVENT_WRITTEN 3

// A read has ended. On success its parts hold the data.
#define EVFAB_EVENT_READ 4

// A peer's write is in this transport's memory. `token` is its notification, and `context` is 0.
#define EVFAB_EVENT_NOTIFIED 5

// A queue that refused an operation has room again. `token` is 0 for sends and RMA, and 1 for receives.
#define EVFAB_EVENT_ROOM 6

// A peer asks the acceptor for a channel, with `request`.
#define EVFAB_EVENT_REQUEST 7

// The acceptor has failed, and takes no more requests.
#define EVFAB_EVENT_ACCEPTOR_FAILED 8

// The channel is open.
#define EVFAB_EVENT_CONNECTED 9

// The channel's last event. EVFAB_OK means that its own evfab_close has delivered everything.
#define EVFAB_EVENT_CLOSED 10

// A timer is due.
#define EVFAB_EVENT_TIMER 11

// No peer can touch the region of evfab_region_deregister any more.
#define EVFAB_EVENT_DEREGISTERED 12

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// This thread's last error, or NULL if it has had none. It lasts until the thread's next call that fails.
const struct evfab_error *evfab_last_error(void);

// The error's code; EVFAB_OK for NULL.
evfab_status evfab_error_code(const struct evfab_error *error);

// The whole message, with the peer, the cause and the remedy. It lasts as long as the error, and is never NULL.
const char *evfab_error_message(const struct evfab_error *error);

// The remedy alone, or "" if evfab has none beyond the message. It lasts as long as the error.
const char *evfab_error_remedy(const struct evfab_error *error);

// Whether the same call can succeed later. For a closed channel: whether a new one can.
bool evfab_error_is_retryable(const struct evfab_error *error);

// For a callback to return: makes `message` this thread's last error, and gives EVFAB_FAILED.
evfab_status evfab_fail(const char *message);

// The library's version, such as "0.1.0".
const char *evfab_version(void);

// Opens a transport, for evfab_transport_free. In a simulated program it is on that program's node,
// and only the options' sizes and EVFAB_OPEN_NO_RMA count. Elsewhere it loads libfabric.
evfab_status evfab_open(const struct evfab_options *options, struct evfab_transport **out);

// Aborts its channels, stops its acceptors and ends its registrations, unless a node still has it.
// Posted buffers return to their pools. Objects that remain refuse work, and must still be freed.
evfab_status evfab_transport_free(struct evfab_transport *transport);

// Fills `out`, which you have made with EVFAB_INIT.
evfab_status evfab_transport_info(const struct evfab_transport *transport, struct evfab_info *out);

// What the macro evfab_poll calls. `event_size` is that of the header's evfab_event. Events beyond
// `capacity` stay for the next call. In a simulated program, other programs run if there is none.
int evfab_poll_sized(const struct evfab_transport *transport,
                     struct evfab_event *events,
                     size_t capacity,
                     size_t event_size);

// Sleeps until a poll may find something, a waker is used, or `timeout_ns` has passed. It may return
// early. In a simulated program, other programs run meanwhile.
evfab_status evfab_wait(const struct evfab_transport *transport, uint64_t timeout_ns);

// The one descriptor for your own epoll loop, which stays the transport's. Watch it for input,
// level-triggered. It covers traffic, timers and wakers. The simulator gives EVFAB_UNSUPPORTED.
int evfab_wait_fd(const struct evfab_transport *transport);

// Call it before each sleep on the wait descriptor. It gives 1 if you may sleep, 0 if you must poll
// again first, or a negative code.
int evfab_prepare_wait(const struct evfab_transport *transport);

// The time on the transport's clock: monotonic on real fabrics, and virtual in the simulator.
uint64_t evfab_now(const struct evfab_transport *transport);

// Sleeps without polling: in virtual time in a simulated program, and elsewhere in real time. Use it
// for every pause in code that also runs in the simulator.
evfab_status evfab_sleep(uint64_t duration_ns);

// Asks for an EVFAB_EVENT_TIMER with `context` at the time `due`. `out` may be NULL, and needs no freeing.
evfab_status evfab_set_timer(const struct evfab_transport *transport,
                             uint64_t due,
                             uint64_t context,
                             struct evfab_timer *out);

// Stops a timer. It gives false if that has fired, though its event may still come.
bool evfab_cancel_timer(const struct evfab_transport *transport, struct evfab_timer timer);

// Allocates and registers `count` buffers of `buffer_size` bytes, for evfab_pool_free. Registering is
// slow, so make pools at the start. The first buffer starts on a page, and the others follow without gaps.
evfab_status evfab_pool_new(const struct evfab_transport *transport,
                            size_t count,
                            size_t buffer_size,
                            struct evfab_pool **out);

// Gives up the pool. Its memory stays until its last buffer has returned.
void evfab_pool_free(struct evfab_pool *pool);

// Takes a buffer, which keeps its old bytes. It gives NULL while all are in use.
struct evfab_buffer *evfab_pool_take(const struct evfab_pool *pool);

// How many buffers are free. It counts them one by one, so it is for checks and reports.
size_t evfab_pool_available(const struct evfab_pool *pool);

// The buffer's first byte, or NULL if the buffer is not yours. Leave its bytes alone while it is posted.
void *evfab_buffer_data(const struct evfab_buffer *buffer);

// How many bytes it has room for, or 0 if the buffer is not yours.
size_t evfab_buffer_capacity(const struct evfab_buffer *buffer);

// Returns the buffer to its pool. Releasing NULL does nothing, so pass it the `buffer` of any event.
evfab_status evfab_buffer_release(struct evfab_buffer *buffer);

// Sends the first `len` bytes of the buffer as one message. An EVFAB_EVENT_SENT follows.
evfab_status evfab_send(const struct evfab_channel *channel,
                        const struct evfab_buffer *buffer,
                        size_t len,
                        uint64_t token);

// Offers the whole buffer for one message, also before the channel is connected. An EVFAB_EVENT_RECEIVED
// follows. A message waits until a receive is posted, and one that is too long for it ends the channel.
evfab_status evfab_receive(const struct evfab_channel *channel,
                           const struct evfab_buffer *buffer,
                           uint64_t token);

// Has the transport keep receives posted from `pool`. Up to `channels` channels share it, so give them all
// the same number; it needs a buffer for each. Messages have token 0. Release their buffers soon.
evfab_status evfab_receive_from(const struct evfab_channel *channel,
                                const struct evfab_pool *pool,
                                size_t channels);

// Sends up to 4 parts as one message, without a copy. An EVFAB_EVENT_SENT follows.
evfab_status evfab_send_parts(const struct evfab_channel *channel,
                              const struct evfab_part *parts,
                              size_t count,
                              uint64_t token);

// Offers up to 4 parts for one message, which fills them in order. A buffer among them offers all its
// bytes, whatever its `len`. An EVFAB_EVENT_RECEIVED follows.
evfab_status evfab_receive_parts(const struct evfab_channel *channel,
                                 const struct evfab_part *parts,
                                 size_t count,
                                 uint64_t token);

// Writes the parts to the peer's memory, at `offset` from the first byte of `target`. An EVFAB_EVENT_WRITTEN
// follows. Unless `notification` is NULL, the peer gets an EVFAB_EVENT_NOTIFIED with it once the data is
// there; on verbs and on the default simulator, only while its channel has a receive posted.
evfab_status evfab_write(const struct evfab_channel *channel,
                         const struct evfab_part *parts,
                         size_t count,
                         const struct evfab_remote_handle *target,
                         uint64_t offset,
                         const uint32_t *notification,
                         uint64_t token);

// Fills the parts from the peer's memory, at `offset` from the first byte of `source`. An EVFAB_EVENT_READ follows.
evfab_status evfab_read(const struct evfab_channel *channel,
                        const struct evfab_part *parts,
                        size_t count,
                        const struct evfab_remote_handle *source,
                        uint64_t offset,
                        uint64_t token);

// What this channel's peer needs to read or write `region`. The channel must be connected. Prefer it to
// evfab_region_handle, as each adapter of a host has its own keys.
evfab_status evfab_handle_for_peer(const struct evfab_channel *channel,
                                   const struct evfab_region *region,
                                   struct evfab_remote_handle *out);

// Delivers what was accepted, and then closes. The EVFAB_EVENT_CLOSED says whether that was done within
// `timeout_ns`. Receives that are posted can still be filled, and messages beyond those are dropped.
evfab_status evfab_close(const struct evfab_channel *channel, uint64_t timeout_ns);

// Closes at once. What is in flight may be lost.
evfab_status evfab_abort(const struct evfab_channel *channel);

// Aborts the channel, unless it is closing or has ended. Its remaining events still come, with their
// buffers and its context, so keep what that points to until its EVFAB_EVENT_CLOSED.
evfab_status evfab_channel_free(struct evfab_channel *channel);

// Changes the context of the events that you have not polled yet.
evfab_status evfab_set_context(const struct evfab_channel *channel, uint64_t context);

// The peer's address, or "" while its name is unresolved. It lasts until the next call of this on the channel.
const char *evfab_channel_peer(const struct evfab_channel *channel);

// The peer's connect, accept or reject data, with its bytes in `len`. It lasts until the next call of this
// on the channel.
const void *evfab_channel_peer_data(const struct evfab_channel *channel, size_t *len);

// Starts to connect to `address`, which is "host:port", and gives a channel for evfab_channel_free. An
// EVFAB_EVENT_CONNECTED or an EVFAB_EVENT_CLOSED follows by the timeout.
evfab_status evfab_connect(const struct evfab_transport *transport,
                           const char *address,
                           const struct evfab_channel_options *options,
                           struct evfab_channel **out);

// Listens at `address`, and gives an acceptor for evfab_acceptor_free. Port 0 picks a free port. Requests
// arrive as events with `context`.
evfab_status evfab_listen(const struct evfab_transport *transport,
                          const char *address,
                          uint64_t context,
                          struct evfab_acceptor **out);

// The address that it listens at, with the real port. It lasts as long as the acceptor.
const char *evfab_acceptor_address(const struct evfab_acceptor *acceptor);

// Stops listening, and rejects the requests that are unanswered. Accepted channels stay open.
evfab_status evfab_acceptor_free(struct evfab_acceptor *acceptor);

// Accepts a request of this acceptor, and gives a channel for evfab_channel_free. An EVFAB_EVENT_CONNECTED
// or an EVFAB_EVENT_CLOSED follows. It takes the request also if it fails, and then rejects it.
evfab_status evfab_accept(const struct evfab_acceptor *acceptor,
                          struct evfab_request *request,
                          const struct evfab_channel_options *options,
                          struct evfab_channel **out);

// Rejects a request of this acceptor, and tells the peer `data`. It takes the request also if it fails.
evfab_status evfab_reject(const struct evfab_acceptor *acceptor,
                          struct evfab_request *request,
                          const void *data,
                          size_t data_len);

// Rejects a request without data.
void evfab_request_free(struct evfab_request *request);

// The peer's address. It lasts as long as the request.
const char *evfab_request_peer(const struct evfab_request *request);

// The peer's connect data, with its bytes in `len`. It lasts as long as the request.
const void *evfab_request_data(const struct evfab_request *request, size_t *len);

// Fills `out`, which you have made with EVFAB_INIT.
evfab_status evfab_channel_counters(const struct evfab_channel *channel, struct evfab_counters *out);

// The sum over all channels, closed ones included. It fills `out`, which you have made with EVFAB_INIT.
evfab_status evfab_transport_counters(const struct evfab_transport *transport, struct evfab_counters *out);

// Registers memory, and gives a region for evfab_region_free or evfab_region_deregister.
evfab_status evfab_register(const struct evfab_transport *transport,
                            const struct evfab_region_options *options,
                            struct evfab_region **out);

// The region's first byte.
void *evfab_region_data(const struct evfab_region *region);

// What a peer needs to read or write the region, on a host with one adapter. See evfab_handle_for_peer.
evfab_status evfab_region_handle(const struct evfab_region *region, struct evfab_remote_handle *out);

// Gives up the region. Its registration ends once its operations have, at a later poll.
void evfab_region_free(struct evfab_region *region);

// Like evfab_region_free, and an EVFAB_EVENT_DEREGISTERED with `context` says when no peer can touch it any more.
evfab_status evfab_region_deregister(struct evfab_region *region,
                                     uint64_t context);

// Writes `count` handles to `bytes` with a version and a checksum, and their length to `len`. They take at
// most 7 bytes and 26 for each. Two always fit the connect data of verbs. Rust reads them with decode_list.
evfab_status evfab_handles_encode(const struct evfab_remote_handle *handles,
                                  size_t count,
                                  void *bytes,
                                  size_t capacity,
                                  size_t *len);

// Reads what evfab_handles_encode wrote, or one handle from Rust's to_bytes, and refuses anything else. It
// writes up to `capacity` handles, and their number to `count`.
evfab_status evfab_handles_decode(const void *bytes,
                                  size_t len,
                                  struct evfab_remote_handle *handles,
                                  size_t capacity,
                                  size_t *count);

// Gives a waker for evfab_waker_free, which ends the transport's current or next wait.
evfab_status evfab_transport_waker(const struct evfab_transport *transport, struct evfab_waker **out);

// Gives a copy for evfab_waker_free, such as of one that a callback was only lent.
evfab_status evfab_waker_clone(const struct evfab_waker *waker, struct evfab_waker **out);

// Uses the waker, which stays yours.
evfab_status evfab_wake(const struct evfab_waker *waker);

// Frees a waker.
void evfab_waker_free(struct evfab_waker *waker);

// The number of its run.
uint64_t evfab_block_run_number(const struct evfab_block *block);

// How many events it has: at least 1.
size_t evfab_block_event_count(const struct evfab_block *block);

// Whether all its events are whole.
bool evfab_block_is_whole(const struct evfab_block *block);

// Fills `out`, which you have made with EVFAB_INIT, with the event at `index`. Ids ascend with the index.
evfab_status evfab_block_event(const struct evfab_block *block, size_t index, struct evfab_built_event *out);

// Says that its events are dealt with, and frees its buffers for new ones.
void evfab_block_free(struct evfab_block *block);

// Frees it unused, so that its builder counts the events as lost. The run goes on.
void evfab_block_abandon(struct evfab_block *block);

// Like evfab_block_abandon, for a sink that has failed on another thread. Its node leaves the run with `message`.
void evfab_block_fail(struct evfab_block *block,
                      const char *message);

// Checks the settings, and gives them for evfab_config_free.
evfab_status evfab_config_new(const struct evfab_run_options *options, struct evfab_config **out);

// Reads the TOML file that describes a run, and gives its settings for evfab_config_free. Your program can
// then be one node of a run whose others are `evfab events --run FILE`. The keys for backends, sources
// and sinks are left to you.
evfab_status evfab_config_load(const char *path, struct evfab_config **out);

// Like evfab_config_load, for the text of such a file.
evfab_status evfab_config_parse(const char *text, struct evfab_config **out);

// How many nodes the run has.
size_t evfab_config_rank_count(const struct evfab_config *config);

// The EVFAB_RANK_ flags of a rank, with both roles set if it has both; 0 if there is no such rank.
uint64_t evfab_config_rank_flags(const struct evfab_config *config, size_t rank);

// The rank of the node that has this `name` in the description.
evfab_status evfab_config_rank_named(const struct evfab_config *config, const char *name, size_t *out);

// Frees the settings. What was made with them does not need them.
void evfab_config_free(struct evfab_config *config);

// Makes the sink that writes the run files of `rank` to `folder`, for evfab_node_new or evfab_sink_free. Nothing
// is ever overwritten. In a simulated program the simulation waits for the disk, so a seed gives the same run.
evfab_status evfab_sink_files(const struct evfab_config *config,
                              size_t rank,
                              const char *folder,
                              const struct evfab_file_options *options,
                              struct evfab_sink **out);

// Opens a run file or a folder of them, for evfab_recording_free. Unless `run_number` is NULL, the files of
// other runs are left out.
evfab_status evfab_recording_open(const char *path, const uint64_t *run_number, struct evfab_recording **out);

// Gives the next block by run and id, for evfab_block_free, or NULL after the last. EVFAB_DAMAGED says where
// something is wrong; call it again for the blocks that follow.
evfab_status evfab_recording_next(const struct evfab_recording *recording, struct evfab_block **out);

// Gives a copy of `config` with the recording's ids, sizes and checksums, for evfab_config_free. Its sources
// must have the recorded ranks.
evfab_status evfab_recording_config(const struct evfab_recording *recording,
                                    const struct evfab_config *config,
                                    struct evfab_config **out);

// Makes the source that supplies the recorded fragments of `rank` again, for evfab_node_new or
// evfab_source_free. With `events_per_second` of 0 they come as fast as they are taken.
evfab_status evfab_source_replay(const struct evfab_recording *recording,
                                 size_t rank,
                                 uint64_t events_per_second,
                                 struct evfab_source **out);

// Closes its files. Its blocks and sources stay usable.
void evfab_recording_free(struct evfab_recording *recording);

// Listens, registers the run's memory, and gives a node for evfab_node_free. It takes `source` and `sink`,
// also if it fails; pass NULL for the one that its role does not need.
//
// The transport must have no channels, and its events are the node's for good: you get none from it again,
// not even of a timer or a deregistration. You can still register memory with it, wait on it, and free it.
evfab_status evfab_node_new(const struct evfab_transport *transport,
                            const struct evfab_config *config,
                            size_t rank,
                            struct evfab_source *source,
                            struct evfab_sink *sink,
                            const struct evfab_node_options *options,
                            struct evfab_node **out);

// Works and sleeps until the run is over.
evfab_status evfab_node_run(const struct evfab_node *node);

// Does a bounded amount of work, for a loop of your own, and never blocks. It gives an EVFAB_STEP_ value or a
// negative code. After EVFAB_STEP_IDLE you may sleep on the transport.
int evfab_node_step(const struct evfab_node *node);

// With EVFAB_NODE_KEEP_LINKS: keeps the links alive until any node starts a run. It gives 1 with that run's
// number in `run_number`, which may be NULL; 0 once the links are closed; or a negative code.
int evfab_node_next_run(const struct evfab_node *node, uint64_t *run_number);

// From any thread: ends the run on all nodes, after the last event that any source has read. After
// `limit_ns` they drop what they hold, and count it as lost; with EVFAB_FOREVER nothing is lost.
evfab_status evfab_node_stop(const struct evfab_node *node, uint64_t limit_ns);

// From any thread: has this node leave the run without loss, while the others go on.
evfab_status evfab_node_retire(const struct evfab_node *node);

// From any thread: stops the current run, and has evfab_node_next_run start this one on all nodes.
evfab_status evfab_node_start_run(const struct evfab_node *node, uint64_t run_number);

// From any thread: stops the current run, and tells all nodes that none follows.
evfab_status evfab_node_close(const struct evfab_node *node);

// From any thread: fills `out`, which you have made with EVFAB_INIT. The counts are a millisecond old at
// most, and final after a run.
evfab_status evfab_node_stats(const struct evfab_node *node, struct evfab_stats *out);

// Frees the node with its source and its sink. To the others, a node that is freed during a run has died.
evfab_status evfab_node_free(struct evfab_node *node);

// Makes the sink that hands each block of `rank` to one consumer of `name`, without a copy. It is for
// evfab_node_new or evfab_sink_free. In a simulated program, the simulation waits up to a minute for each.
evfab_status evfab_sink_publish(const struct evfab_config *config,
                                size_t rank,
                                const char *name,
                                uint64_t flags,
                                struct evfab_sink **out);

// Waits up to `timeout_ns` for the first builder that publishes `name`, and gives a consumer for
// evfab_consumer_free. Without flags it is a worker: each block goes to one of those, in the builder's memory.
evfab_status evfab_consumer_connect(const char *name,
                                    uint64_t flags,
                                    uint64_t timeout_ns,
                                    struct evfab_consumer **out);

// Gives the next block, for evfab_block_free, or NULL once every builder has gone. After EVFAB_TIMED_OUT, and
// after an error of one builder such as EVFAB_NODE_DIED, you can go on. Blocks that a worker holds when its
// process ends count as lost.
evfab_status evfab_consumer_next(const struct evfab_consumer *consumer,
                                 uint64_t timeout_ns,
                                 struct evfab_block **out);

// Leaves. Blocks that you hold stay readable.
void evfab_consumer_free(struct evfab_consumer *consumer);

// Makes the source of `rank` that sends what a producer of `name` writes, for evfab_node_new on the same
// transport or for evfab_source_free.
evfab_status evfab_source_producers(const struct evfab_transport *transport,
                                    const struct evfab_config *config,
                                    size_t rank,
                                    const char *name,
                                    struct evfab_source **out);

// Waits up to `timeout_ns` for the source of `rank` that takes producers of `name`, and for its run. It gives a
// producer for evfab_producer_finish or evfab_producer_free.
evfab_status evfab_producer_connect(const char *name,
                                    size_t rank,
                                    uint64_t timeout_ns,
                                    struct evfab_producer **out);

// The lowest id that it can still push.
uint64_t evfab_producer_next_id(const struct evfab_producer *producer);

// Copies the payload of `id` into the ring. Ids must ascend. While the ring is full it waits, and after
// `timeout_ns` it gives EVFAB_TIMED_OUT with nothing written.
evfab_status evfab_producer_push(const struct evfab_producer *producer,
                                 uint64_t id,
                                 const void *payload,
                                 size_t len,
                                 uint64_t timeout_ns);

// Says that it has no fragment below `id`.
evfab_status evfab_producer_skip_to(const struct evfab_producer *producer, uint64_t id);

// Ends the source's data, and waits until the source has taken all of it. It frees the producer, also if it fails.
evfab_status evfab_producer_finish(struct evfab_producer *producer);

// Leaves without finishing, so that another producer can follow. What it has pushed is still sent.
void evfab_producer_free(struct evfab_producer *producer);

// Gives a ring for evfab_ring_free, over `len` bytes at `offset` in a region of the node's transport. At most
// `max_in_flight` payloads are out at a time.
evfab_status evfab_ring_new(const struct evfab_region *region,
                            size_t offset,
                            size_t len,
                            size_t max_in_flight,
                            struct evfab_ring **out);

// The position up to which the writer may use the memory again.
uint64_t evfab_ring_free_position(const struct evfab_ring *ring);

// Sends the ring's next `len` bytes from where they are, as the payload of `id`. That is a message of its
// own, so it suits large fragments, and a source that attaches must not also push. `overlap` more
// bytes go with it, with which the next payload begins again.
// After EVFAB_FULL, EVFAB_TOO_LONG or EVFAB_EXHAUSTED the bytes are still next; after EVFAB_LATE they are skipped.
evfab_status evfab_packer_attach(struct evfab_packer *packer,
                                 uint64_t id,
                                 const struct evfab_ring *ring,
                                 size_t len,
                                 size_t overlap);

// Frees the ring. Payloads that are in flight keep their region.
void evfab_ring_free(struct evfab_ring *ring);

// Makes a sink of your own, for evfab_node_new or evfab_sink_free.
evfab_status evfab_sink_new(const struct evfab_sink_callbacks *callbacks, struct evfab_sink **out);

// Makes a sink that gives every block to two others, without a copy. It takes both, also if it fails. The
// slower sets the pace, and an event that either loses counts as lost.
evfab_status evfab_sink_tee(struct evfab_sink *first, struct evfab_sink *second, struct evfab_sink **out);

// Frees a sink that no node has taken.
void evfab_sink_free(struct evfab_sink *sink);

// Makes a source of your own, for evfab_node_new or evfab_source_free.
evfab_status evfab_source_new(const struct evfab_source_callbacks *callbacks, struct evfab_source **out);

// Makes a source of made-up payloads, for evfab_node_new or evfab_source_free. Their lengths have this mean
// and deviation. With `events_per_second` of 0 they come as fast as they are taken.
evfab_status evfab_source_generator(size_t mean,
                                    size_t std_dev,
                                    uint64_t seed,
                                    uint64_t events_per_second,
                                    struct evfab_source **out);

// Frees a source that no node has taken.
void evfab_source_free(struct evfab_source *source);

// The lowest id that it takes. After a failure that can be further on than the last one pushed.
uint64_t evfab_packer_next_id(const struct evfab_packer *packer);

// How many more fragments it takes now.
uint64_t evfab_packer_wanted(const struct evfab_packer *packer);

// The longest payload of a fragment.
size_t evfab_packer_max_payload(const struct evfab_packer *packer);

// The time on the transport's clock.
uint64_t evfab_packer_now(const struct evfab_packer *packer);

// Whether the run is stopping, and the ids that it takes are ones that another source has read.
bool evfab_packer_is_stopping(const struct evfab_packer *packer);

// Copies in the payload of `id`, and says that the source has no fragment before it. After EVFAB_FULL keep
// the fragment and return; after EVFAB_LATE drop it.
evfab_status evfab_packer_push(struct evfab_packer *packer, uint64_t id, const void *payload, size_t len);

// Says that the source has no fragment below `id`. A sparse source does so whenever it can, since builders
// wait for its word on each id.
evfab_status evfab_packer_skip_to(struct evfab_packer *packer, uint64_t id);

// Says that the source has more at `time`, or when its waker is used; EVFAB_FOREVER for only then. It may be
// asked earlier.
evfab_status evfab_packer_wait_until(struct evfab_packer *packer, uint64_t time);

// Says that the source has no more in this run.
evfab_status evfab_packer_end(struct evfab_packer *packer);

// Gives a waker for evfab_waker_free, which has the source asked again.
evfab_status evfab_packer_waker(const struct evfab_packer *packer, struct evfab_waker **out);

// Makes a simulation with no nodes, for evfab_sim_free.
evfab_status evfab_sim_new(const struct evfab_sim_options *options, struct evfab_sim **out);

// Kills its programs as evfab_sim_stop does, and frees it.
evfab_status evfab_sim_free(struct evfab_sim *sim);

// Adds a host, which the others can reach by `name`. The first has the address 10.0.0.1. A simulation has at
// most 65,536.
evfab_status evfab_sim_add_node(const struct evfab_sim *sim, const char *name);

// Changes the network for what is sent from now on.
evfab_status evfab_sim_set_network(const struct evfab_sim *sim, const struct evfab_network *network);

// Starts a program on a node, with EVFAB_PROGRAM_ flags. It begins when the simulation runs. Keep what `user`
// points to until evfab_sim_run, evfab_sim_stop or evfab_sim_free has returned.
evfab_status evfab_sim_spawn(const struct evfab_sim *sim,
                             const char *node,
                             evfab_program program,
                             void *user,
                             uint64_t flags);

// Runs until every program has returned or was killed, but for those in the background, and then kills the
// rest. It gives EVFAB_TEST_FAILED at once if a program fails, and on a deadlock or a livelock, whose message
// says who waits for what.
evfab_status evfab_sim_run(const struct evfab_sim *sim);

// Runs for this much virtual time, and leaves the programs where they are. It fails as evfab_sim_run does.
evfab_status evfab_sim_run_for(const struct evfab_sim *sim, uint64_t duration_ns);

// Kills every program, and waits until each has returned.
evfab_status evfab_sim_stop(const struct evfab_sim *sim);

// The seed, from which your test can draw its own numbers.
uint64_t evfab_sim_seed(const struct evfab_sim *sim);

// The virtual time, which starts at 0.
uint64_t evfab_sim_now(const struct evfab_sim *sim);

// A hash of every packet, queue entry, registration and fault so far, with its time.
uint64_t evfab_sim_trace_hash(const struct evfab_sim *sim);

// Writes the first 1,048,576 entries of the timeline to `path`, as JSON for Perfetto. It needs EVFAB_SIM_TIMELINE.
evfab_status evfab_sim_write_timeline(const struct evfab_sim *sim,
                                      const char *path);

// Schedules faults, one on each line as in a plan, such as "crash node=builder at=5ms for=20ms". Their nodes
// may be added later. The manual's page on the simulator lists them.
evfab_status evfab_sim_inject(const struct evfab_sim *sim, const char *faults);

// Schedules the faults of the plan in this file, and ignores its seed and its profile.
evfab_status evfab_sim_apply_plan(const struct evfab_sim *sim, const char *path);

// Draws faults from the seed for the next `period_ns`, on all nodes. By then each has ended, and crashed nodes
// have restarted. `kinds` has the names of those to draw, such as "busy crash", or is NULL for all.
evfab_status evfab_sim_chaos(const struct evfab_sim *sim,
                             uint64_t period_ns,
                             const char *kinds);

// Kills the node's programs now. Unlike a fault, this is not recorded in the plan.
evfab_status evfab_sim_crash(const struct evfab_sim *sim, const char *node);

// Starts a node that is down, with its programs that have EVFAB_PROGRAM_RESTARTS.
evfab_status evfab_sim_restart(const struct evfab_sim *sim, const char *node);

// The seed, the profile and the faults that have struck, as the text of a plan that replays this run. It lasts
// until the next call of this.
const char *evfab_sim_plan(const struct evfab_sim *sim);

// Calls `test` for each seed. A run also fails if a program has, or if a transport or registered memory leaks.
//
// At the first failure it shrinks the run's faults to the fewest that still fail, which calls `test` again.
// It then saves their plan, prints to standard error how to replay it, writes the seed to `failed_seed`
// unless that is NULL, and gives EVFAB_TEST_FAILED.
//
// In the environment, EVFAB_SEED=N or EVFAB_SEED=A..B replaces the seeds, EVFAB_PLAN=FILE replays one plan,
// and EVFAB_TIMELINE=FILE gets the timeline of the last run.
evfab_status evfab_sim_sweep(const struct evfab_sweep_options *options,
                             evfab_test test,
                             void *user,
                             uint64_t *failed_seed);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* EVFAB_H */
