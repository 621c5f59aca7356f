#include "fabric/publisher.h"

#include <set>

#include "fabric/message.h"
#include "formats/http.h"
#include "platform/error.h"

namespace graft::fabric {
namespace {

constexpr Seconds kHelloTimeout{5};
constexpr std::chrono::milliseconds kRetryInterval{500};
// How soon a server that was started again is noticed.
constexpr std::chrono::milliseconds kPollInterval{2000};
constexpr std::chrono::milliseconds kStopInterval{50};

// People have the URL at hand that their OpenAI client takes.
std::set<std::string> server_urls(std::span<const std::string> given) {
  std::set<std::string> urls;
  for (const std::string& text : given) {
    std::string url = base_url(text);
    if (url.ends_with("/v1") && !url.ends_with("//v1")) url.resize(url.size() - 3);
    urls.insert(std::move(url));
  }
  return urls;
}

}  // namespace

struct Publisher::Version {
  Version(Index its_step, std::function<AdapterImage()> pack)
      : step(its_step), pack_(std::move(pack)) {}

  std::shared_ptr<const SharedImage> image() {
    const std::scoped_lock lock(mutex_);
    if (!image_) image_ = std::make_shared<const SharedImage>(pack_());
    pack_ = nullptr;
    return image_;
  }

  const Index step;

 private:
  std::mutex mutex_;
  std::function<AdapterImage()> pack_;
  std::shared_ptr<const SharedImage> image_;
};

Publisher::Publisher(const PublishOptions& options, Reporter& reporter)
    : name_(options.name),
      reporter_(reporter),
      source_(options.fabric, [this](const std::string& text) { warn(text); }) {
  for (const std::string& url : server_urls(options.urls))
    links_.emplace_back(Remote{url, options.key});
  for (Link& link : links_) link.thread = std::thread([this, &link] { keep_up(link); });
}

Publisher::~Publisher() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (Link& link : links_) link.thread.join();
}

void Publisher::publish(Index step, std::function<AdapterImage()> pack) {
  auto version = std::make_shared<Version>(step, std::move(pack));
  const std::scoped_lock lock(mutex_);
  newest_.swap(version);
  changed_.notify_all();
}

void Publisher::report() {
  std::unique_lock lock(mutex_);
  const std::vector<Remark> remarks = std::exchange(remarks_, {});
  lock.unlock();
  for (const auto& [is_warning, text] : remarks) {
    is_warning ? reporter_.warning(text) : reporter_.notice(text);
  }
}

bool Publisher::confirm(Seconds timeout, const std::function<bool()>& gives_up) {
  std::unique_lock lock(mutex_);
  const auto has_settled = [this](const Link& link) { return link.settled == newest_; };
  const auto all_have = [&] { return std::ranges::all_of(links_, has_settled); };
  const Clock::time_point start = Clock::now();
  const auto waits_on = [&] { return Clock::now() - start < timeout && !(gives_up && gives_up()); };
  if (!changed_.wait_for(lock, std::min<Seconds>(timeout, Seconds(1)), all_have)) {
    lock.unlock();
    report();
    if (waits_on()) {
      reporter_.notice(
          fmt::format("Waiting up to {:g} s for servers to take the adapter", timeout.count()));
    }
    for (bool is_over = false; !is_over && waits_on(); lock.unlock()) {
      lock.lock();
      is_over = changed_.wait_for(lock, kStopInterval, all_have);
    }
    lock.lock();
  }
  bool all_serve = true;
  for (const Link& link : links_) {
    const bool serves = has_settled(link) && link.failure.empty();
    all_serve = all_serve && serves;
    remarks_.push_back(
        {!serves,
         serves ? fmt::format("{} serves step {} as '{}' ({})", link.server.url, newest_->step,
                              name_, link.fingerprint)
                : format_message("{} has not confirmed step {}: {}. To publish it later, "
                                 "repeat the command with @resume",
                                 link.server.url, newest_->step,
                                 link.failure.empty() ? "it has not answered yet" : link.failure)});
  }
  lock.unlock();
  report();
  return all_serve;
}

void Publisher::keep_up(Link& link) {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const std::shared_ptr<Version> version = newest_;
    bool is_away = false;
    lock.unlock();
    try {
      update(link, version);
      lock.lock();
    } catch (const Refusal& refusal) {
      lock.lock();
      note_failure(link, refusal.what());
      link.settled = version;
    } catch (const std::exception& error) {
      lock.lock();
      note_failure(link, error.what());
      link.settled = nullptr;
      is_away = true;
    }
    changed_.notify_all();
    changed_.wait_for(lock, is_away ? kRetryInterval : kPollInterval,
                      [&] { return stopping_ || (!is_away && newest_ != version); });
  }
}

// Only the link's own thread changes it, and so may read it without the lock.
void Publisher::update(Link& link, const std::shared_ptr<Version>& version) {
  const Remote::Reply hello = link.server.call(kHelloRoute, write_message({}), kHelloTimeout,
                                               [this] { return stopping_.load(); });
  const std::uint64_t instance = Message(hello.body, "its answer").word("instance");
  if (!version || (version == link.settled && instance == link.instance)) return;
  link.instance = instance;
  std::string fingerprint = send(link, *version, hello);
  const std::scoped_lock lock(mutex_);
  if (link.fingerprint.empty() || !link.failure.empty()) {
    remarks_.push_back({false, fmt::format("Publishing '{}' to {}, from step {} on", name_,
                                           link.server.url, version->step)});
  }
  link.settled = version;
  link.fingerprint = std::move(fingerprint);
  link.failure.clear();
}

std::string Publisher::send(Link& link, Version& version, const Remote::Reply& hello) {
  const std::vector<std::string> theirs = Message(hello.body, "its answer").texts("providers");
  for (std::vector<std::string> untried = link.fallback.order(theirs);;) {
    const Offer offer = source_.offer(version.image(), untried, hello.local_host);
    try {
      return announce(link, version, offer);
    } catch (const Refusal&) {
      throw;
    } catch (const TransferError& error) {
      std::erase_if(untried, [&](const std::string& name) {
        return name == offer.provider || std::ranges::count(source_.providers(), name) == 0;
      });
      const auto warning = link.fallback.note({offer.provider, error.what()}, untried);
      if (!warning || stopping_) throw;
      warn(fmt::format("publishing to {}: {}", link.server.url, *warning));
    }
  }
}

std::string Publisher::announce(const Link& link, Version& version, const Offer& offer) {
  const std::shared_ptr<const SharedImage> image = version.image();
  const std::string message = write_message(
      {{"name", name_}, {"step", version.step}, {"offer", offer.to_json()}}, image->manifest());
  try {
    const Remote::Reply reply = link.server.call(kPublishRoute, message, offer_time(image->bytes()),
                                                 [this] { return stopping_.load(); });
    source_.close(offer.id, Source::Outcome::AllRead);
    return fmt::format("{:.100}", Message(reply.body, "its answer").text("system_fingerprint"));
  } catch (const Refusal&) {
    // A server refuses before it reads, or after it has read all.
    source_.close(offer.id, Source::Outcome::AllRead);
    throw;
  } catch (...) {
    source_.close(offer.id, Source::Outcome::Unknown);
    throw;
  }
}

void Publisher::warn(std::string text) {
  const std::scoped_lock lock(mutex_);
  remarks_.push_back({true, std::move(text)});
}

void Publisher::note_failure(Link& link, const std::string& cause) {
  if (link.failure.empty() && !stopping_) {
    remarks_.push_back({true, fmt::format("cannot publish to {}: {}. Training goes on, and so do "
                                          "the tries",
                                          link.server.url, cause)});
  }
  link.failure = cause;
}

}  // namespace graft::fabric
