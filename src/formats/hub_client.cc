#include "formats/hub_client.h"

#include <algorithm>
#include <thread>

#include "base/strings.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::size_t kMaxPageBytes = std::size_t{64} << 20;
constexpr int kMaxPages = 200;
constexpr std::chrono::milliseconds kFirstPause{500};
// The hub counts requests in windows of five minutes. Doubled, these pauses outlast one.
constexpr std::chrono::milliseconds kFirstRateLimitPause{10'000};
constexpr std::chrono::seconds kMaxPause{301};
constexpr long kUnauthorized = 401;
constexpr long kRangeNotSatisfiable = 416;
constexpr long kTooManyRequests = 429;

std::string explained(const std::string& failure, const HttpResponse& response) {
  if (response.explanation.empty()) return failure;
  return fmt::format("{}, \"{}\"", failure, response.explanation);
}

}  // namespace

HubClient::HubClient(HubSettings settings, HubRepository repository, Reporter& reporter)
    : settings_(std::move(settings)),
      repository_(std::move(repository)),
      reporter_(reporter),
      http_(settings_.http) {}

std::string HubClient::branch_commit() {
  const std::string url =
      fmt::format("{}/api/{}/{}/revision/{}", settings_.endpoint, repository_.kind(),
                  repository_.name, replace_all(repository_.branch(), "/", "%2F"));
  std::string commit = parse_commit(get_page(url).first, url);
  // Every download begins here, so this is said once.
  if (!token_refusal_.empty()) {
    reporter_.notice(
        fmt::format("the hub refused your token ({}), so {} is fetched without it; `hf auth login` "
                    "or HF_TOKEN sets a new one",
                    token_refusal_, repository_.name));
  }
  return commit;
}

HubListing HubClient::listing(const std::string& commit) {
  const std::string url = fmt::format("{}/api/{}/{}/tree/{}", settings_.endpoint,
                                      repository_.kind(), repository_.name, commit);
  HubListing files;
  std::string query = "?recursive=true";
  for (int page = 0; page < kMaxPages; ++page) {
    const auto [body, next] = get_page(url + query);
    files.merge(parse_listing(body, url));
    // Only the query is taken from the link, so that the token stays with the endpoint.
    const std::size_t mark = next.find('?');
    if (mark == std::string::npos) return files;
    query = next.substr(mark);
  }
  fail("{} lists more than the limit of {} pages of files", url, kMaxPages);
}

void HubClient::download(const std::string& commit, const std::string& name, std::uint64_t size,
                         PartialBlob& blob, const std::function<void()>& on_growth) {
  const std::string url = fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repository_.page(),
                                      commit, encode_url_path(name));
  const auto store = [&](std::uint64_t position, std::span<const std::byte> bytes) {
    if (position + bytes.size() > size) {
      fail("{} is longer than the {} bytes that the hub lists for it", url, size);
    }
    blob.write(position, bytes);
    on_growth();
  };
  const auto fill = [&] {
    std::uint64_t furthest = blob.size();
    for (int failures = 0; blob.size() < size;) {
      ByteRange range{blob.size()};
      const std::uint64_t end =
          range.first + std::min(size - range.first, settings_.max_request_bytes);
      if (size > settings_.max_request_bytes) range.last = end - 1;
      HttpResponse response = get(url, range, store);
      if (blob.size() == size) return;
      if (blob.size() == end && response.failure.empty()) continue;
      if (response.failure.empty() || response.status == kRangeNotSatisfiable) {
        response.failure = fmt::format("it ended after {} of {} bytes", blob.size(), size);
        response.transient = true;
      }
      // A poor connection that keeps getting further is never given up on.
      failures = blob.size() > furthest ? 1 : failures + 1;
      furthest = std::max(furthest, blob.size());
      pause_or_fail(url, response, failures);
    }
  };
  fill();
  if (blob.finish()) return;
  reporter_.warning(fmt::format("{} arrived damaged; downloading it again", name));
  fill();
  if (!blob.finish()) {
    fail("{} does not have the hash that the hub lists for it; check HF_ENDPOINT and any proxy",
         url);
  }
}

HttpResponse HubClient::get(const std::string& url, ByteRange range, const HttpClient::Sink& sink) {
  HttpResponse response = http_.get(url, range, sink);
  const bool sent_token = !settings_.http.bearer_token.empty() && token_refusal_.empty();
  if (response.status != kUnauthorized || !sent_token) return response;
  token_refusal_ = explained(response.failure, response);
  http_.drop_token();
  return http_.get(url, range, sink);
}

std::pair<std::string, std::string> HubClient::get_page(const std::string& url) {
  for (int failures = 1;; ++failures) {
    std::string body;
    const HttpResponse response =
        get(url, {}, [&](std::uint64_t position, std::span<const std::byte> bytes) {
          if (position + bytes.size() > kMaxPageBytes) {
            fail("the answer of {} is beyond the limit of {} bytes", url, kMaxPageBytes);
          }
          body.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
        });
    if (response.failure.empty()) return {std::move(body), response.next_page};
    pause_or_fail(url, response, failures);
  }
}

std::string HubClient::token_advice() const {
  if (settings_.withholds_token) return "unset HF_HUB_DISABLE_IMPLICIT_TOKEN to send your token";
  if (!token_refusal_.empty()) {
    return fmt::format("renew your token (HF_TOKEN), which the hub refused ({})", token_refusal_);
  }
  return settings_.http.bearer_token.empty() ? "set HF_TOKEN to a token that may read it"
                                             : "check that your token (HF_TOKEN) may read it";
}

void HubClient::refuse_if_denied(const std::string& url, const HttpResponse& response) const {
  const std::string answer =
      explained(fmt::format("HTTP {} from {}", response.status, url), response);
  // To those who may not see a private model, the hub answers as it does for one that is not there.
  const bool is_absent = response.status == kUnauthorized || response.status == 404;
  if (is_absent && repository_.is_dataset) {
    fail_input(
        "the hub offers no Parquet files for hf:{0} ({1}); check the spelling, and if the dataset "
        "is private or gated, {2}. If the hub has not converted it, fetch its own files with `hf "
        "download {0} --repo-type dataset --local-dir DIR`, and name DIR",
        repository_.name, answer, token_advice());
  }
  if (is_absent) {
    fail_input(
        "{} is not a folder here, and the hub does not offer it ({}); check the spelling, and if "
        "the model is private or gated, {}",
        repository_.name, answer, token_advice());
  }
  if (response.status == 403) {
    fail_input("the hub denies access to {} ({}); accept its terms at {}/{}, and {}",
               repository_.name, answer, settings_.endpoint, repository_.page(), token_advice());
  }
}

void HubClient::pause_or_fail(const std::string& url, const HttpResponse& response,
                              int failures) const {
  refuse_if_denied(url, response);
  const std::string failure = explained(response.failure, response);
  const bool is_limited = response.status == kTooManyRequests;
  if (!response.transient || failures >= settings_.attempts) {
    fail("cannot fetch {}: {}; check {} and run again, which keeps what has arrived", url, failure,
         is_limited ? "what else uses up your rate limit, which a token (HF_TOKEN) raises,"
                    : "the network");
  }
  const bool is_named = response.retry_after.count() > 0;
  const std::chrono::milliseconds first =
      is_limited && !is_named ? kFirstRateLimitPause : kFirstPause;
  const auto pause = std::max<std::chrono::milliseconds>(first * (1 << (failures - 1)),
                                                         std::min(response.retry_after, kMaxPause));
  reporter_.warning(fmt::format("{}: {}; trying again in {} s", url, failure,
                                std::chrono::duration<double>(pause).count()));
  wait(pause);
}

// In steps, since a report of progress is where a caller can give up.
void HubClient::wait(std::chrono::milliseconds pause) const {
  constexpr std::chrono::milliseconds kStep{500};
  for (std::chrono::milliseconds done{0}; done < pause;) {
    const std::chrono::milliseconds step = std::min(kStep, pause - done);
    settings_.sleep ? settings_.sleep(step) : std::this_thread::sleep_for(step);
    done += step;
    reporter_.progress("Waiting for the hub", static_cast<double>(done.count()),
                       static_cast<double>(pause.count()), "");
  }
}

}  // namespace graft
