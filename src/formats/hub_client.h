#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "formats/http.h"
#include "formats/hub.h"
#include "formats/hub_cache.h"
#include "formats/hub_listing.h"

namespace graft {

/// Talks to the hub about one repository, and tries again after failures that may pass. Throws
/// InputError if the hub refuses, and Error if it cannot be reached.
class HubClient {
 public:
  HubClient(HubSettings settings, HubRepository repository, Reporter& reporter);

  std::string branch_commit();
  HubListing listing(const std::string& commit);

  /// Completes and verifies `blob`, calling `on_growth` as it grows.
  void download(const std::string& commit, const std::string& name, std::uint64_t size,
                PartialBlob& blob, const std::function<void()>& on_growth);

 private:
  /// Goes on without the token once the hub has refused it, as it does for public files too.
  HttpResponse get(const std::string& url, ByteRange range, const HttpClient::Sink& sink);

  /// The body, and the address of the next page if there is one.
  std::pair<std::string, std::string> get_page(const std::string& url);

  /// Waits before the next attempt, or throws if there should be none.
  void pause_or_fail(const std::string& url, const HttpResponse& response, int failures) const;
  void refuse_if_denied(const std::string& url, const HttpResponse& response) const;
  std::string token_advice() const;
  void wait(std::chrono::milliseconds pause) const;

  HubSettings settings_;
  HubRepository repository_;
  Reporter& reporter_;
  HttpClient http_;
  /// How the hub refused the token. Empty if it has not.
  std::string token_refusal_;
};

}  // namespace graft
