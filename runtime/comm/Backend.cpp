#include "runtime/comm/Backend.h"

#include "runtime/Error.h"

#include <algorithm>
#include <format>

namespace hp {

std::string describeCollective(std::string_view kind, int64_t count, c10::ScalarType dtype,
                               const Rendezvous &group) {
  return std::format("{} of {} {} elements among {}", kind, count, c10::toString(dtype),
                     group.describe());
}

std::string describeTransfer(int64_t count, c10::ScalarType dtype, int64_t from, int64_t to,
                             const Rendezvous &group) {
  return std::format("the transfer of {} {} elements from rank {} to rank {}", count,
                     c10::toString(dtype), group.rankOf(from), group.rankOf(to));
}

void requireLink(int64_t from, int64_t to, const Rendezvous &group) {
  if (from == to || std::min(from, to) < 0 || std::max(from, to) >= group.size())
    throw Error(std::format("a group of {} has no link from member {} to member {}", group.size(),
                            from, to));
}

} // namespace hp
