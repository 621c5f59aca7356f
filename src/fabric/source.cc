#include "fabric/source.h"

#include <condition_variable>
#include <thread>

namespace graft::fabric {

// An endpoint, and the thread that drives it. A reader that did not finish may have left reads
// that the provider would still answer from the image. Then the endpoint takes no more offers, and
// closes after its last, and only that frees the image.
class Source::Outlet {
 public:
  Outlet(Domain& domain, std::string provider)
      : domain_(domain),
        provider_(std::move(provider)),
        endpoint_(domain.open_endpoint()),
        address_(endpoint_->address()),
        thread_([this] { drive(); }) {}

  ~Outlet() {
    {
      const std::scoped_lock lock(mutex_);
      while (!standing_.empty()) end(standing_.begin(), Outcome::Unknown);
      takes_offers_ = false;
    }
    changed_.notify_one();
    thread_.join();
  }

  bool is_over() const {
    const std::scoped_lock lock(mutex_);
    return !takes_offers_ && standing_.empty();
  }

  std::optional<Offer> offer(const Domain& domain,
                             const std::shared_ptr<const SharedImage>& image) {
    const std::scoped_lock lock(mutex_);
    if (&domain != &domain_ || !takes_offers_) return std::nullopt;
    Offer offer{random_word(), provider_, address_, id_, image->in(domain_)};
    const auto time = std::chrono::ceil<Clock::duration>(offer_time(image->bytes()));
    standing_[offer.id] = {image, Clock::now() + time};
    // shm has room for 256 readers, and never forgets one.
    constexpr int kMaxShmOffers = 200;
    if (provider_ == "shm" && ++offers_ == kMaxShmOffers) takes_offers_ = false;
    changed_.notify_one();
    return offer;
  }

  void close(std::uint64_t offer, Outcome outcome) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = standing_.find(offer); found != standing_.end()) end(found, outcome);
  }

 private:
  struct Standing {
    std::shared_ptr<const SharedImage> image;
    Clock::time_point deadline;
  };
  using Offers = std::map<std::uint64_t, Standing>;

  void end(Offers::iterator offer, Outcome outcome) {
    if (outcome == Outcome::Unknown) {
      in_doubt_.push_back(std::move(offer->second.image));
      takes_offers_ = false;
    }
    standing_.erase(offer);
    changed_.notify_one();
  }

  bool await_work() {
    std::unique_lock lock(mutex_);
    const Clock::time_point now = Clock::now();
    for (auto next = standing_.begin(); next != standing_.end();) {
      const auto offer = next++;
      if (now > offer->second.deadline) end(offer, Outcome::Unknown);
    }
    changed_.wait(lock, [this] { return !standing_.empty() || !takes_offers_; });
    return !standing_.empty();
  }

  void drive() {
    constexpr std::chrono::milliseconds kProgressWait{5};
    while (await_work()) {
      try {
        endpoint_->progress(kProgressWait);
      } catch (const TransferError&) {
        // One reader's fault, which that reader reports. The others go on.
        std::this_thread::sleep_for(kProgressWait);
      }
    }
    endpoint_.reset();
    const std::scoped_lock lock(mutex_);
    in_doubt_.clear();
  }

  Domain& domain_;
  const std::string provider_;
  const std::uint64_t id_ = random_word();
  std::unique_ptr<Endpoint> endpoint_;
  const Address address_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Offers standing_;
  std::vector<std::shared_ptr<const SharedImage>> in_doubt_;
  bool takes_offers_ = true;
  int offers_ = 0;
  std::thread thread_;
};

Source::Source(Fabric kind, Warn warn) : network_(kind), warn_(std::move(warn)) {
  network_.providers();
}
Source::~Source() = default;

Offer Source::offer(const std::shared_ptr<const SharedImage>& image,
                    std::span<const std::string> providers, const std::string& local_host) {
  std::vector<std::string> untried = fallback_.order(network_.common(providers));
  while (true) {
    const std::string provider = untried.front();
    untried.erase(untried.begin());
    try {
      return offer_over(provider, image, local_host);
    } catch (const Error& error) {
      const std::optional<std::string> warning = fallback_.note({provider, error.what()}, untried);
      if (!warning) throw;
      if (warn_) warn_(*warning);
    }
  }
}

Offer Source::offer_over(const std::string& provider,
                         const std::shared_ptr<const SharedImage>& image,
                         const std::string& local_host) {
  Domain& domain = network_.domain(provider, local_host);
  const std::scoped_lock lock(mutex_);
  outlets_.remove_if([](const Outlet& outlet) { return outlet.is_over(); });
  for (Outlet& outlet : outlets_) {
    if (std::optional<Offer> made = outlet.offer(domain, image)) return std::move(*made);
  }
  return outlets_.emplace_back(domain, provider).offer(domain, image).value();
}

void Source::close(std::uint64_t offer, Outcome outcome) {
  const std::scoped_lock lock(mutex_);
  for (Outlet& outlet : outlets_) outlet.close(offer, outcome);
}

}  // namespace graft::fabric
