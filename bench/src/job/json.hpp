#pragma once

#include <nlohmann/json.hpp>

namespace mpx::bench {

using Json = nlohmann::ordered_json;

}  // namespace mpx::bench
