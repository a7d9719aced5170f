// evfab for C++17: move-only objects over evfab.h, which has the details of each call and the rules on threads.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
// A call that fails throws evfab::Error. What your own callbacks throw is caught, and becomes the error of
// their run. An object of a transport that is destroyed on another thread leaks.

#ifndef EVFAB_HPP
#define EVFAB_HPP

#include <evfab.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace evfab {

// A duration, or a time on a transport's clock.
using Nanos = std::chrono::nanoseconds;
inline constexpr Nanos forever = Nanos::max();

class Error : public std::runtime_error {
public:
    explicit Error(const evfab_error *error)
        : std::runtime_error(evfab_error_message(error)), code_(evfab_error_code(error)),
          remedy_(evfab_error_remedy(error)), is_retryable_(error && evfab_error_is_retryable(error)) {}

    evfab_status code() const noexcept { return code_; }
    const std::string &remedy() const noexcept { return remedy_; }
    bool is_retryable() const noexcept { return is_retryable_; }

private:
    evfab_status code_;
    std::string remedy_;
    bool is_retryable_;
};

// Throws the last error if `result` is negative, and else returns it.
inline int check(int result) {
    if (result < 0) throw Error(evfab_last_error());
    return result;
}

// Elements that something else owns.
template <typename T>
class Span {
public:
    constexpr Span() noexcept = default;
    constexpr Span(T *data, std::size_t size) noexcept : data_(data), size_(size) {}

    constexpr T *data() const noexcept { return data_; }
    constexpr std::size_t size() const noexcept { return size_; }
    constexpr bool empty() const noexcept { return size_ == 0; }
    constexpr T *begin() const noexcept { return data_; }
    constexpr T *end() const noexcept { return data_ + size_; }
    constexpr T &operator[](std::size_t index) const noexcept { return data_[index]; }

private:
    T *data_ = nullptr;
    std::size_t size_ = 0;
};

// A struct of evfab.h with its size and all defaults: evfab::defaults<evfab_options>().
template <typename T>
T defaults() noexcept {
    T value{};
    value.struct_size = sizeof value;
    return value;
}

namespace detail {

inline std::uint64_t ns(Nanos time) noexcept {
    return time == forever ? EVFAB_FOREVER : static_cast<std::uint64_t>(std::max(time, Nanos::zero()).count());
}

inline Nanos nanos(std::uint64_t time) noexcept {
    return Nanos(static_cast<Nanos::rep>(std::min(time, static_cast<std::uint64_t>(forever.count()))));
}

// For the calls that give NULL after an error.
template <typename T>
T *given(T *pointer) {
    if (!pointer) throw Error(evfab_last_error());
    return pointer;
}

// Calls a function whose last argument is `out`.
template <typename T, typename Function, typename... Arguments>
T out(Function function, Arguments... arguments) {
    T value{};
    check(function(arguments..., &value));
    return value;
}

template <typename T, typename Function, typename... Arguments>
T filled(Function function, Arguments... arguments) {
    T value = defaults<T>();
    check(function(arguments..., &value));
    return value;
}

// False for `expected`, and throws any other error.
inline bool unless(evfab_status expected, evfab_status status) {
    return status != expected && check(status) == EVFAB_OK;
}

template <typename Code>
evfab_status catching(Code &&code) noexcept {
    try {
        code();
        return EVFAB_OK;
    } catch (const std::exception &error) {
        return evfab_fail(error.what());
    } catch (...) {
        return evfab_fail("it threw something that is no std::exception");
    }
}

// Owns one object of the C API. It is empty when it is made by default, or was moved from.
template <typename T, auto Free>
class Owner {
public:
    Owner() noexcept = default;
    explicit Owner(T *object) noexcept : object_(object) {}

    // The object, for calls of the C API.
    T *get() const noexcept { return object_.get(); }
    // Gives the object up without freeing it.
    T *release() noexcept { return object_.release(); }
    void reset() noexcept { object_.reset(); }
    explicit operator bool() const noexcept { return object_ != nullptr; }

private:
    struct Deleter {
        void operator()(T *object) const noexcept { Free(object); }
    };
    std::unique_ptr<T, Deleter> object_;
};

}  // namespace detail

// Sleeps in virtual time in a simulated program, and elsewhere in real time.
inline void sleep(Nanos duration) { check(evfab_sleep(detail::ns(duration))); }

// Memory

// One registered buffer, with the size of its contents. Destroying it returns it to its pool.
class Buffer : public detail::Owner<evfab_buffer, evfab_buffer_release> {
public:
    Buffer() noexcept = default;
    explicit Buffer(evfab_buffer *buffer, std::size_t size = 0) noexcept : Owner(buffer), size_(size) {}

    std::byte *data() const noexcept { return get() ? static_cast<std::byte *>(evfab_buffer_data(get())) : nullptr; }
    std::size_t size() const noexcept { return get() ? size_ : 0; }
    std::size_t capacity() const noexcept { return get() ? evfab_buffer_capacity(get()) : 0; }
    std::string_view text() const noexcept { return {reinterpret_cast<const char *>(data()), size()}; }

    // Makes the first `size` bytes the contents, whatever they hold.
    void resize(std::size_t size) {
        if (size > capacity()) {
            throw std::length_error(std::to_string(size) + " bytes do not fit a buffer of " +
                                    std::to_string(capacity()));
        }
        size_ = size;
    }

    void assign(const void *bytes, std::size_t size) {
        resize(size);
        if (size > 0) std::memcpy(data(), bytes, size);
    }
    void assign(std::string_view bytes) { assign(bytes.data(), bytes.size()); }

private:
    std::size_t size_ = 0;
};

class Pool : public detail::Owner<evfab_pool, evfab_pool_free> {
public:
    using Owner::Owner;

    // Throws while all buffers are in use.
    Buffer take() const { return Buffer(detail::given(evfab_pool_take(get()))); }
    // The buffer is empty while all are in use.
    Buffer try_take() const noexcept { return Buffer(evfab_pool_take(get())); }
    std::size_t available() const noexcept { return evfab_pool_available(get()); }
};

using RemoteHandle = evfab_remote_handle;

class Region : public detail::Owner<evfab_region, evfab_region_free> {
public:
    using Owner::Owner;

    std::byte *data() const noexcept { return static_cast<std::byte *>(evfab_region_data(get())); }
    evfab_part part(std::size_t offset, std::size_t size) const noexcept { return {nullptr, get(), offset, size}; }
    RemoteHandle handle() const { return detail::out<RemoteHandle>(evfab_region_handle, get()); }
    // Gives the region up, and asks for an EVFAB_EVENT_DEREGISTERED.
    void deregister(std::uint64_t context) && { check(evfab_region_deregister(release(), context)); }
};

// The memory of one operation: up to 4 ranges of regions, of which one may be a buffer instead.
class Parts {
public:
    Parts() noexcept = default;
    Parts(evfab_part range) { add(range); }
    Parts(Buffer buffer) { add(std::move(buffer)); }

    Parts &add(evfab_part range) {
        if (count_ == std::size(parts_)) throw std::length_error("an operation has at most 4 parts");
        parts_[count_++] = range;
        return *this;
    }

    Parts &add(Buffer buffer) {
        if (buffer_) throw std::length_error("an operation has at most one buffer");
        add(evfab_part{buffer.get(), nullptr, 0, buffer.size()});
        buffer_ = std::move(buffer);
        return *this;
    }

private:
    friend class Channel;

    template <typename Post>
    bool post(Post post) {
        // Those that were moved from have lost their buffer.
        for (evfab_part &part : parts_) part.buffer = part.buffer ? buffer_.get() : nullptr;
        if (!detail::unless(EVFAB_QUEUE_FULL, post(parts_, count_))) return false;
        buffer_.release();
        return true;
    }

    evfab_part parts_[4] = {};
    std::size_t count_ = 0;
    Buffer buffer_;
};

// Bytes with a version and a checksum, for connect data or a message.
inline std::string encode_handles(const std::vector<RemoteHandle> &handles) {
    std::string bytes(7 + 26 * handles.size(), '\0');
    bytes.resize(
        detail::out<std::size_t>(evfab_handles_encode, handles.data(), handles.size(), bytes.data(), bytes.size()));
    return bytes;
}

inline std::vector<RemoteHandle> decode_handles(std::string_view bytes) {
    std::vector<RemoteHandle> handles(bytes.size() / 2);
    handles.resize(
        detail::out<std::size_t>(evfab_handles_decode, bytes.data(), bytes.size(), handles.data(), handles.size()));
    return handles;
}

// Channels

class Waker : public detail::Owner<evfab_waker, evfab_waker_free> {
public:
    using Owner::Owner;

    Waker clone() const { return Waker(detail::out<evfab_waker *>(evfab_waker_clone, get())); }
    void wake() const noexcept { evfab_wake(get()); }
};

// How to connect or to accept.
struct ChannelOptions {
    std::uint64_t context = 0;
    std::string data{};
    Nanos timeout = std::chrono::seconds(10);
    // For connecting: the longest pause between attempts, or zero for a single one.
    Nanos retry = Nanos::zero();

    evfab_channel_options in_c() const noexcept {
        // In C, 0 stands for the default.
        const std::uint64_t timeout_ns = std::max<std::uint64_t>(detail::ns(timeout), 1);
        return {sizeof(evfab_channel_options), context, data.data(), data.size(), timeout_ns, detail::ns(retry)};
    }
};

// A post takes its buffer only if it succeeds. The `try_` calls give false for a full queue, and an
// EVFAB_EVENT_ROOM follows; the others throw.
class Channel : public detail::Owner<evfab_channel, evfab_channel_free> {
public:
    using Owner::Owner;

    [[nodiscard]] bool try_send(Buffer &buffer, std::uint64_t token = 0) {
        return posted(buffer, evfab_send(get(), buffer.get(), buffer.size(), token));
    }
    [[nodiscard]] bool try_receive(Buffer &buffer, std::uint64_t token = 0) {
        return posted(buffer, evfab_receive(get(), buffer.get(), token));
    }
    [[nodiscard]] bool try_send(Parts &parts, std::uint64_t token = 0) {
        return parts.post([&](auto first, auto count) { return evfab_send_parts(get(), first, count, token); });
    }
    [[nodiscard]] bool try_receive(Parts &parts, std::uint64_t token = 0) {
        return parts.post([&](auto first, auto count) { return evfab_receive_parts(get(), first, count, token); });
    }
    [[nodiscard]] bool try_write(Parts &parts, const RemoteHandle &target, std::uint64_t offset,
                                 std::optional<std::uint32_t> notification = {}, std::uint64_t token = 0) {
        const std::uint32_t *value = notification ? &*notification : nullptr;
        return parts.post(
            [&](auto first, auto count) { return evfab_write(get(), first, count, &target, offset, value, token); });
    }
    [[nodiscard]] bool try_read(Parts &parts, const RemoteHandle &source, std::uint64_t offset,
                                std::uint64_t token = 0) {
        return parts.post(
            [&](auto first, auto count) { return evfab_read(get(), first, count, &source, offset, token); });
    }

    void send(Buffer &&buffer, std::uint64_t token = 0) { must(try_send(buffer, token)); }
    void receive(Buffer &&buffer, std::uint64_t token = 0) { must(try_receive(buffer, token)); }
    void send(Parts &&parts, std::uint64_t token = 0) { must(try_send(parts, token)); }
    void receive(Parts &&parts, std::uint64_t token = 0) { must(try_receive(parts, token)); }
    void write(Parts &&parts, const RemoteHandle &target, std::uint64_t offset,
               std::optional<std::uint32_t> notification = {}, std::uint64_t token = 0) {
        must(try_write(parts, target, offset, notification, token));
    }
    void read(Parts &&parts, const RemoteHandle &source, std::uint64_t offset, std::uint64_t token = 0) {
        must(try_read(parts, source, offset, token));
    }

    void receive_from(const Pool &pool, std::size_t channels = 1) {
        check(evfab_receive_from(get(), pool.get(), channels));
    }
    RemoteHandle handle_for_peer(const Region &region) const {
        return detail::out<RemoteHandle>(evfab_handle_for_peer, get(), region.get());
    }
    void close(Nanos timeout) { check(evfab_close(get(), detail::ns(timeout))); }
    void abort() { check(evfab_abort(get())); }
    void set_context(std::uint64_t context) { check(evfab_set_context(get(), context)); }
    std::string peer() const { return detail::given(evfab_channel_peer(get())); }
    std::string peer_data() const {
        std::size_t size = 0;
        const void *data = detail::given(evfab_channel_peer_data(get(), &size));
        return {static_cast<const char *>(data), size};
    }
    evfab_counters counters() const { return detail::filled<evfab_counters>(evfab_channel_counters, get()); }

private:
    static bool posted(Buffer &buffer, evfab_status status) {
        return detail::unless(EVFAB_QUEUE_FULL, status) && buffer.release();
    }
    static void must(bool was_posted) { check(was_posted ? EVFAB_OK : EVFAB_QUEUE_FULL); }
};

// A peer's wish to connect. Destroying it rejects it.
class Request : public detail::Owner<evfab_request, evfab_request_free> {
public:
    using Owner::Owner;

    std::string peer() const { return detail::given(evfab_request_peer(get())); }
    std::string data() const {
        std::size_t size = 0;
        const void *data = detail::given(evfab_request_data(get(), &size));
        return {static_cast<const char *>(data), size};
    }
};

class Acceptor : public detail::Owner<evfab_acceptor, evfab_acceptor_free> {
public:
    using Owner::Owner;

    std::string address() const { return detail::given(evfab_acceptor_address(get())); }
    Channel accept(Request request, const ChannelOptions &options = {}) {
        const evfab_channel_options in_c = options.in_c();
        return Channel(detail::out<evfab_channel *>(evfab_accept, get(), request.release(), &in_c));
    }
    void reject(Request request, std::string_view data = {}) {
        check(evfab_reject(get(), request.release(), data.data(), data.size()));
    }
};

// Something that has happened, as in evfab_event. It owns its buffer and its request.
struct Event {
    evfab_event_kind kind;
    std::uint64_t context;
    std::uint64_t token;
    // The operation's bytes, in all its parts.
    std::size_t size;
    Buffer buffer;
    Request request;
    // Set if it did not go well.
    std::optional<Error> error;

    // Throws the error, if there is one.
    Event &check() {
        if (error) throw *error;
        return *this;
    }
};

class Transport : public detail::Owner<evfab_transport, evfab_transport_free> {
public:
    using Owner::Owner;

    // In a simulated program it opens on that program's node, and elsewhere on libfabric.
    static Transport open(const evfab_options &options = defaults<evfab_options>()) {
        return Transport(detail::out<evfab_transport *>(evfab_open, &options));
    }
    static Transport open(const std::string &provider) {
        auto options = defaults<evfab_options>();
        options.provider = provider.c_str();
        return open(options);
    }

    evfab_info info() const { return detail::filled<evfab_info>(evfab_transport_info, get()); }
    evfab_counters counters() const { return detail::filled<evfab_counters>(evfab_transport_counters, get()); }
    Nanos now() const noexcept { return detail::nanos(evfab_now(get())); }
    Waker waker() const { return Waker(detail::out<evfab_waker *>(evfab_transport_waker, get())); }

    Pool pool(std::size_t count, std::size_t buffer_size) {
        return Pool(detail::out<evfab_pool *>(evfab_pool_new, get(), count, buffer_size));
    }

    // Allocates zeroed memory, with EVFAB_ACCESS_ flags.
    Region allocate(std::size_t size, std::uint64_t access) { return register_memory(nullptr, size, access, nullptr); }

    // Registers your own memory. `owner` is destroyed, on any thread, when nothing can touch that any more.
    Region register_memory(void *data, std::size_t size, std::uint64_t access, std::shared_ptr<void> owner) {
        using Kept = std::shared_ptr<void>;
        const evfab_region_options options{sizeof options, data, size, access,
                                           [](void *kept) noexcept { delete static_cast<Kept *>(kept); },
                                           new Kept(std::move(owner))};
        return Region(detail::out<evfab_region *>(evfab_register, get(), &options));
    }

    Channel connect(const std::string &address, const ChannelOptions &options = {}) {
        const evfab_channel_options in_c = options.in_c();
        return Channel(detail::out<evfab_channel *>(evfab_connect, get(), address.c_str(), &in_c));
    }
    Acceptor listen(const std::string &address, std::uint64_t context = 0) {
        return Acceptor(detail::out<evfab_acceptor *>(evfab_listen, get(), address.c_str(), context));
    }

    // Replaces `events` with up to 64 that have happened, and returns whether there are any. It never blocks.
    bool poll(std::vector<Event> &events) {
        evfab_event batch[64];
        events.clear();
        events.reserve(std::size(batch));
        const auto count = static_cast<std::size_t>(check(evfab_poll(get(), batch, std::size(batch))));
        for (const evfab_event &event : Span<evfab_event>(batch, count)) {
            events.push_back({event.kind, event.context, event.token, event.len, Buffer(event.buffer, event.buffer_len),
                              Request(event.request), std::nullopt});
        }
        // Only now, so that every buffer has an owner if this throws.
        for (std::size_t index = 0; index < count; index++) {
            if (batch[index].error) events[index].error.emplace(batch[index].error);
        }
        return count > 0;
    }

    // Polls and sleeps until there are events or `timeout` has passed.
    bool next_events(std::vector<Event> &events, Nanos timeout = forever) {
        for (const Nanos start = now(); !poll(events);) {
            const Nanos left = timeout == forever ? forever : timeout - (now() - start);
            if (left <= Nanos::zero()) return false;
            wait(left);
        }
        return true;
    }

    void wait(Nanos timeout = forever) { check(evfab_wait(get(), detail::ns(timeout))); }
    int wait_fd() const { return check(evfab_wait_fd(get())); }
    [[nodiscard]] bool prepare_wait() { return check(evfab_prepare_wait(get())) == 1; }
    evfab_timer set_timer(Nanos due, std::uint64_t context = 0) {
        return detail::out<evfab_timer>(evfab_set_timer, get(), detail::ns(due), context);
    }
    bool cancel_timer(evfab_timer timer) noexcept { return evfab_cancel_timer(get(), timer); }
};

// The event builder

struct Rank {
    std::string address;
    // EVFAB_RANK_ flags.
    std::uint64_t flags = 0;
    std::size_t max_fragment_size = 0;
};

class Config : public detail::Owner<evfab_config, evfab_config_free> {
public:
    using Owner::Owner;

    // The ranks in `options` are not used.
    static Config of(const std::vector<Rank> &ranks, evfab_run_options options = defaults<evfab_run_options>()) {
        std::vector<evfab_rank> in_c;
        for (const Rank &rank : ranks) in_c.push_back({rank.address.c_str(), rank.flags, rank.max_fragment_size});
        options.ranks = in_c.data();
        options.rank_count = in_c.size();
        return Config(detail::out<evfab_config *>(evfab_config_new, &options));
    }
    static Config load(const std::string &path) {
        return Config(detail::out<evfab_config *>(evfab_config_load, path.c_str()));
    }
    static Config parse(const std::string &text) {
        return Config(detail::out<evfab_config *>(evfab_config_parse, text.c_str()));
    }

    std::size_t rank_count() const noexcept { return evfab_config_rank_count(get()); }
    bool is_source(std::size_t rank) const noexcept { return evfab_config_rank_flags(get(), rank) & EVFAB_RANK_SOURCE; }
    bool is_builder(std::size_t rank) const noexcept {
        return evfab_config_rank_flags(get(), rank) & EVFAB_RANK_BUILDER;
    }
    std::size_t rank_named(const std::string &name) const {
        return detail::out<std::size_t>(evfab_config_rank_named, get(), name.c_str());
    }
};

// One event of a block. It lasts as long as the block.
struct BuiltEvent {
    std::uint64_t id;
    // EVFAB_WHOLE, EVFAB_INCOMPLETE or EVFAB_CORRUPT.
    std::uint64_t integrity;
    Span<const evfab_fragment> fragments;
    Span<const std::size_t> missing;
};

// A range of events. Destroying it says that they are dealt with, unless an exception that was thrown since it
// was made or moved does so: they then count as lost.
class Block : public detail::Owner<evfab_block, evfab_block_free> {
public:
    class Iterator {
    public:
        Iterator(const Block &block, std::size_t index) noexcept : block_(&block), index_(index) {}
        BuiltEvent operator*() const { return (*block_)[index_]; }
        Iterator &operator++() noexcept {
            index_++;
            return *this;
        }
        bool operator!=(const Iterator &other) const noexcept { return index_ != other.index_; }

    private:
        const Block *block_;
        std::size_t index_;
    };

    using Owner::Owner;
    Block() noexcept = default;
    Block(Block &&other) noexcept : Owner(std::move(other)) {}
    Block &operator=(Block &&other) noexcept {
        Owner::operator=(std::move(other));
        return *this;
    }
    ~Block() {
        if (std::uncaught_exceptions() > exceptions_) evfab_block_abandon(release());
    }

    std::uint64_t run_number() const noexcept { return evfab_block_run_number(get()); }
    std::size_t size() const noexcept { return evfab_block_event_count(get()); }
    bool is_whole() const noexcept { return evfab_block_is_whole(get()); }
    BuiltEvent operator[](std::size_t index) const {
        const auto event = detail::filled<evfab_built_event>(evfab_block_event, get(), index);
        return {
            event.id, event.integrity, {event.fragments, event.fragment_count}, {event.missing, event.missing_count}};
    }
    Iterator begin() const noexcept { return {*this, 0}; }
    Iterator end() const noexcept { return {*this, size()}; }

    void abandon() && noexcept { evfab_block_abandon(release()); }
    void fail(const std::string &why) && noexcept { evfab_block_fail(release(), why.c_str()); }

private:
    int exceptions_ = std::uncaught_exceptions();
};

class Ring : public detail::Owner<evfab_ring, evfab_ring_free> {
public:
    using Owner::Owner;

    static Ring over(const Region &region, std::size_t offset, std::size_t size, std::size_t max_in_flight) {
        return Ring(detail::out<evfab_ring *>(evfab_ring_new, region.get(), offset, size, max_in_flight));
    }
    std::uint64_t free_position() noexcept { return evfab_ring_free_position(get()); }
};

// Takes the fragments of one block, during a source's `fill`.
class Packer {
public:
    explicit Packer(evfab_packer *packer) noexcept : packer_(packer) {}
    Packer(const Packer &) = delete;
    Packer &operator=(const Packer &) = delete;

    evfab_packer *get() const noexcept { return packer_; }
    std::uint64_t next_id() const noexcept { return evfab_packer_next_id(packer_); }
    std::uint64_t wanted() const noexcept { return evfab_packer_wanted(packer_); }
    std::size_t max_payload() const noexcept { return evfab_packer_max_payload(packer_); }
    Nanos now() const noexcept { return detail::nanos(evfab_packer_now(packer_)); }
    bool is_stopping() const noexcept { return evfab_packer_is_stopping(packer_); }
    Waker waker() const { return Waker(detail::out<evfab_waker *>(evfab_packer_waker, packer_)); }

    // False if the fragment must be offered again in a later call. One that is late is dropped, and counts as lost.
    [[nodiscard]] bool try_push(std::uint64_t id, const void *payload, std::size_t size) {
        const evfab_status status = evfab_packer_push(packer_, id, payload, size);
        return status == EVFAB_LATE || detail::unless(EVFAB_FULL, status);
    }
    // Throws where try_push gives false, which it never does for the next id while some are wanted.
    void push(std::uint64_t id, const void *payload, std::size_t size) {
        check(try_push(id, payload, size) ? EVFAB_OK : EVFAB_FULL);
    }
    // Like try_push, for the ring's next bytes, without a copy. It is also false while earlier payloads are in the way.
    [[nodiscard]] bool try_attach(std::uint64_t id, Ring &ring, std::size_t size, std::size_t overlap = 0) {
        const evfab_status status = evfab_packer_attach(packer_, id, ring.get(), size, overlap);
        return status == EVFAB_LATE || (status != EVFAB_EXHAUSTED && detail::unless(EVFAB_FULL, status));
    }
    void skip_to(std::uint64_t id) { check(evfab_packer_skip_to(packer_, id)); }
    void wait_until(Nanos time) { check(evfab_packer_wait_until(packer_, detail::ns(time))); }
    void end() { check(evfab_packer_end(packer_)); }

private:
    evfab_packer *packer_;
};

// A source of your own, for Source::of. evfab_source_callbacks says when each is called.
class SourceCallbacks {
public:
    virtual ~SourceCallbacks() = default;
    virtual void fill(Packer &packer) = 0;
    virtual void start_run(std::uint64_t /* run_number */) {}
    virtual void end_run() {}
    // A live detector cannot supply an event again.
    virtual bool is_live() const noexcept { return false; }
};

// A sink of your own, for Sink::of. evfab_sink_callbacks says when each is called.
class SinkCallbacks {
public:
    virtual ~SinkCallbacks() = default;
    virtual void take(Block block) = 0;
    virtual Nanos ready_at(Nanos now, const Waker &) noexcept { return now; }
    virtual Nanos flushed_at(Nanos now, const Waker &) noexcept { return now; }
    virtual void start_run(std::uint64_t /* run_number */) {}
    virtual void end_run() {}
};

namespace detail {

// The callbacks that sources and sinks have in common. They take `own` over.
template <typename Callbacks, typename Own>
Callbacks callbacks_of(std::unique_ptr<Own> own) {
    if (!own) throw std::invalid_argument("a source or a sink needs callbacks");
    auto callbacks = defaults<Callbacks>();
    callbacks.start_run = [](void *user, std::uint64_t number) noexcept {
        return catching([&] { static_cast<Own *>(user)->start_run(number); });
    };
    callbacks.end_run = [](void *user) noexcept { return catching([&] { static_cast<Own *>(user)->end_run(); }); };
    callbacks.destroy = [](void *user) noexcept { delete static_cast<Own *>(user); };
    callbacks.user = own.release();
    return callbacks;
}

template <Nanos (SinkCallbacks::*Ask)(Nanos, const Waker &) noexcept>
std::uint64_t ask_sink(void *user, std::uint64_t now, const evfab_waker *lent) noexcept {
    Waker waker(const_cast<evfab_waker *>(lent));
    const Nanos answer = (static_cast<SinkCallbacks *>(user)->*Ask)(nanos(now), waker);
    waker.release();
    return ns(answer);
}

}  // namespace detail

class Source : public detail::Owner<evfab_source, evfab_source_free> {
public:
    using Owner::Owner;

    static Source of(std::unique_ptr<SourceCallbacks> own) {
        const bool is_live = own && own->is_live();
        auto callbacks = detail::callbacks_of<evfab_source_callbacks>(std::move(own));
        callbacks.flags = is_live ? EVFAB_SOURCE_LIVE : 0;
        callbacks.fill = [](void *user, evfab_packer *lent) noexcept {
            Packer packer(lent);
            return detail::catching([&] { static_cast<SourceCallbacks *>(user)->fill(packer); });
        };
        return Source(detail::out<evfab_source *>(evfab_source_new, &callbacks));
    }

    // From a function that takes a Packer &.
    template <typename Fill, typename = std::enable_if_t<std::is_invocable_v<Fill &, Packer &>>>
    static Source of(Fill function) {
        struct Function final : SourceCallbacks {
            explicit Function(Fill &&given) : call(std::move(given)) {}
            void fill(Packer &packer) override { call(packer); }
            Fill call;
        };
        return of(std::make_unique<Function>(std::move(function)));
    }

    static Source generator(std::size_t mean, std::size_t std_dev = 0, std::uint64_t seed = 0,
                            std::uint64_t per_second = 0) {
        return Source(detail::out<evfab_source *>(evfab_source_generator, mean, std_dev, seed, per_second));
    }
    static Source producers(Transport &transport, const Config &config, std::size_t rank, const std::string &name) {
        return Source(
            detail::out<evfab_source *>(evfab_source_producers, transport.get(), config.get(), rank, name.c_str()));
    }
};

class Sink : public detail::Owner<evfab_sink, evfab_sink_free> {
public:
    using Owner::Owner;

    static Sink of(std::unique_ptr<SinkCallbacks> own) {
        auto callbacks = detail::callbacks_of<evfab_sink_callbacks>(std::move(own));
        callbacks.take = [](void *user, evfab_block *block) noexcept {
            return detail::catching([&] { static_cast<SinkCallbacks *>(user)->take(Block(block)); });
        };
        callbacks.ready_at = detail::ask_sink<&SinkCallbacks::ready_at>;
        callbacks.flushed_at = detail::ask_sink<&SinkCallbacks::flushed_at>;
        return Sink(detail::out<evfab_sink *>(evfab_sink_new, &callbacks));
    }

    // From a function that takes a Block.
    template <typename Take, typename = std::enable_if_t<std::is_invocable_v<Take &, Block>>>
    static Sink of(Take function) {
        struct Function final : SinkCallbacks {
            explicit Function(Take &&given) : call(std::move(given)) {}
            void take(Block block) override { call(std::move(block)); }
            Take call;
        };
        return of(std::make_unique<Function>(std::move(function)));
    }

    static Sink files(const Config &config, std::size_t rank, const std::string &folder,
                      const evfab_file_options &options = defaults<evfab_file_options>()) {
        return Sink(detail::out<evfab_sink *>(evfab_sink_files, config.get(), rank, folder.c_str(), &options));
    }
    static Sink publish(const Config &config, std::size_t rank, const std::string &name, std::uint64_t flags = 0) {
        return Sink(detail::out<evfab_sink *>(evfab_sink_publish, config.get(), rank, name.c_str(), flags));
    }
    static Sink tee(Sink first, Sink second) {
        return Sink(detail::out<evfab_sink *>(evfab_sink_tee, first.release(), second.release()));
    }
};

class Node : public detail::Owner<evfab_node, evfab_node_free> {
public:
    // Pass {} for the source or the sink that its role does not need. The node keeps the transport open.
    Node(const Transport &transport, const Config &config, std::size_t rank, Source source, Sink sink,
         const evfab_node_options &options = defaults<evfab_node_options>())
        : Owner(detail::out<evfab_node *>(evfab_node_new, transport.get(), config.get(), rank, source.release(),
                                          sink.release(), &options)) {}

    void run() { check(evfab_node_run(get())); }
    // An EVFAB_STEP_ value.
    int step() { return check(evfab_node_step(get())); }
    std::optional<std::uint64_t> next_run() {
        std::uint64_t number = 0;
        return check(evfab_node_next_run(get(), &number)) ? std::optional(number) : std::nullopt;
    }

    // Any thread can call these.
    void stop(Nanos limit = forever) const { check(evfab_node_stop(get(), detail::ns(limit))); }
    void retire() const { check(evfab_node_retire(get())); }
    void start_run(std::uint64_t number) const { check(evfab_node_start_run(get(), number)); }
    void close() const { check(evfab_node_close(get())); }
    evfab_stats stats() const { return detail::filled<evfab_stats>(evfab_node_stats, get()); }
};

class Recording : public detail::Owner<evfab_recording, evfab_recording_free> {
public:
    explicit Recording(const std::string &path, std::optional<std::uint64_t> run_number = {})
        : Owner(detail::out<evfab_recording *>(evfab_recording_open, path.c_str(),
                                               run_number ? &*run_number : nullptr)) {}

    // The block is empty after the last. After an error of EVFAB_DAMAGED you can go on.
    Block next() { return Block(detail::out<evfab_block *>(evfab_recording_next, get())); }
    Config apply_to(const Config &config) const {
        return Config(detail::out<evfab_config *>(evfab_recording_config, get(), config.get()));
    }
    Source replay(std::size_t rank, std::uint64_t per_second = 0) const {
        return Source(detail::out<evfab_source *>(evfab_source_replay, get(), rank, per_second));
    }
};

class Consumer : public detail::Owner<evfab_consumer, evfab_consumer_free> {
public:
    Consumer(const std::string &name, Nanos timeout, std::uint64_t flags = 0)
        : Owner(detail::out<evfab_consumer *>(evfab_consumer_connect, name.c_str(), flags, detail::ns(timeout))) {}

    // The block is empty once every builder has gone. After an error, EVFAB_TIMED_OUT included, you can go on.
    Block next(Nanos timeout = forever) {
        return Block(detail::out<evfab_block *>(evfab_consumer_next, get(), detail::ns(timeout)));
    }
};

class Producer : public detail::Owner<evfab_producer, evfab_producer_free> {
public:
    Producer(const std::string &name, std::size_t rank, Nanos timeout)
        : Owner(detail::out<evfab_producer *>(evfab_producer_connect, name.c_str(), rank, detail::ns(timeout))) {}

    std::uint64_t next_id() const noexcept { return evfab_producer_next_id(get()); }
    void push(std::uint64_t id, const void *payload, std::size_t size) {
        check(evfab_producer_push(get(), id, payload, size, EVFAB_FOREVER));
    }
    // False if the ring stayed full.
    [[nodiscard]] bool push_within(std::uint64_t id, const void *payload, std::size_t size, Nanos timeout) {
        return detail::unless(EVFAB_TIMED_OUT, evfab_producer_push(get(), id, payload, size, detail::ns(timeout)));
    }
    void skip_to(std::uint64_t id) { check(evfab_producer_skip_to(get(), id)); }
    void finish() && { check(evfab_producer_finish(release())); }
};

// The simulator

// A simulated cluster. evfab_program says what its programs may do. A crash throws an Error of EVFAB_KILLED in
// the node's programs, which they must let through.
class Simulation {
public:
    explicit Simulation(const evfab_sim_options &options)
        : sim_(detail::out<evfab_sim *>(evfab_sim_new, &options)), is_own_(true) {}
    explicit Simulation(std::uint64_t seed) : Simulation(seeded(seed)) {}
    Simulation(const Simulation &) = delete;
    Simulation &operator=(const Simulation &) = delete;
    ~Simulation() { is_own_ ? evfab_sim_free(sim_) : evfab_sim_stop(sim_); }

    evfab_sim *get() const noexcept { return sim_; }
    void add_node(const std::string &name) { check(evfab_sim_add_node(sim_, name.c_str())); }
    void set_network(const evfab_network &network) { check(evfab_sim_set_network(sim_, &network)); }

    // Starts a program, with EVFAB_PROGRAM_ flags. What it refers to must last until `run` or `stop` has returned.
    void spawn(const std::string &node, std::function<void()> program, std::uint64_t flags = 0) {
        const auto call = [](void *user) noexcept {
            return detail::catching(*static_cast<std::function<void()> *>(user));
        };
        check(evfab_sim_spawn(sim_, node.c_str(), call, &programs_.emplace_back(std::move(program)), flags));
    }

    void run() { check(evfab_sim_run(sim_)); }
    // If it throws, the programs are stopped first.
    void run_for(Nanos duration) {
        if (evfab_sim_run_for(sim_, detail::ns(duration)) == EVFAB_OK) return;
        const Error error(evfab_last_error());
        evfab_sim_stop(sim_);
        throw error;
    }
    void stop() { check(evfab_sim_stop(sim_)); }

    void inject(const std::string &faults) { check(evfab_sim_inject(sim_, faults.c_str())); }
    void apply_plan(const std::string &path) { check(evfab_sim_apply_plan(sim_, path.c_str())); }
    void chaos(Nanos period, const char *kinds = nullptr) { check(evfab_sim_chaos(sim_, detail::ns(period), kinds)); }
    void crash(const std::string &node) { check(evfab_sim_crash(sim_, node.c_str())); }
    void restart(const std::string &node) { check(evfab_sim_restart(sim_, node.c_str())); }

    std::uint64_t seed() const noexcept { return evfab_sim_seed(sim_); }
    Nanos now() const noexcept { return detail::nanos(evfab_sim_now(sim_)); }
    std::uint64_t trace_hash() const noexcept { return evfab_sim_trace_hash(sim_); }
    std::string plan() const { return detail::given(evfab_sim_plan(sim_)); }
    void write_timeline(const std::string &path) const { check(evfab_sim_write_timeline(sim_, path.c_str())); }

    // The first run of a sweep that failed.
    struct Failure {
        std::uint64_t seed;
        // Its cause, its plan with the fewest faults, and how to replay it.
        std::string report;
    };

    // Calls `test` for each seed, as evfab_sim_sweep does. A test fails by throwing.
    [[nodiscard]] static std::optional<Failure> sweep(const evfab_sweep_options &options,
                                                      std::function<void(Simulation &)> test) {
        const auto call = [](evfab_sim *sim, void *user) noexcept {
            return detail::catching([&] {
                Simulation lent(Lent{}, sim);
                (*static_cast<std::function<void(Simulation &)> *>(user))(lent);
            });
        };
        std::uint64_t seed = 0;
        if (detail::unless(EVFAB_TEST_FAILED, evfab_sim_sweep(&options, call, &test, &seed))) return std::nullopt;
        return Failure{seed, evfab_error_message(evfab_last_error())};
    }

    // For the seeds from 0 up to `seeds`.
    [[nodiscard]] static std::optional<Failure> sweep(std::uint64_t seeds, std::function<void(Simulation &)> test) {
        if (seeds == 0) throw std::invalid_argument("a sweep of no seeds tests nothing");
        auto options = defaults<evfab_sweep_options>();
        options.seeds = seeds;
        return sweep(options, std::move(test));
    }

private:
    struct Lent {};
    Simulation(Lent, evfab_sim *sim) noexcept : sim_(sim), is_own_(false) {}

    static evfab_sim_options seeded(std::uint64_t seed) noexcept {
        auto options = defaults<evfab_sim_options>();
        options.seed = seed;
        return options;
    }

    std::list<std::function<void()>> programs_;
    evfab_sim *sim_;
    bool is_own_;
};

}  // namespace evfab

#endif  // EVFAB_HPP
