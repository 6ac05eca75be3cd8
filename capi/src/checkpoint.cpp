// Checkpoints and their manifests.
#include "boundary.hpp"
#include "handles.hpp"
#include "mpx/checkpoint_reader.hpp"

using namespace mpx;
using namespace mpx::capi;

namespace {

std::vector<NamedBuffer> named_buffers_of(const mpx_named_buffer_t* buffers, std::size_t length) {
  std::vector<NamedBuffer> all;
  read_array(
      buffers, length, MPX_NAMED_BUFFER_INIT(nullptr, nullptr), "buffers",
      [&](const mpx_named_buffer_t& c) {
        all.push_back({text_of(c.name, "name"), read_output(c.buffer, "buffer"), c.per_rank != 0});
      });
  return all;
}

const CheckpointInfo& info_of(mpx_manifest_t manifest) {
  return required(manifest, "manifest").info;
}

template <class T>
const T& entry_of(const std::vector<T>& entries, std::size_t index) {
  if (index >= entries.size()) {
    invalid("index is " + std::to_string(index) + ", but the checkpoint has " +
            std::to_string(entries.size()));
  }
  return entries[index];
}

}  // namespace

mpx_error_t mpx_checkpoint_save(const char* directory, mpx_adamw_t adamw, mpx_scaler_t scaler,
                                const mpx_named_buffer_t* buffers, size_t length) {
  return guarded(__func__, [&] {
    std::vector<NamedBuffer> own;
    read_or_refuse(required(adamw, "adamw"), scaler, [&] {
      required(directory, "directory");
      own = named_buffers_of(buffers, length);
    });
    if (scaler == nullptr) return save_checkpoint(directory, adamw->adamw, own);
    save_checkpoint(directory, adamw->adamw, scaler->scaler, own);
  });
}

mpx_error_t mpx_checkpoint_verify(const char* directory) {
  return guarded(__func__, [&] { CheckpointReader(text_of(directory, "directory")).verify(); });
}

mpx_error_t mpx_checkpoint_export(const char* directory, const char* file, int masters) {
  return guarded(__func__, [&] {
    CheckpointReader(text_of(directory, "directory"), masters != 0)
        .export_to(text_of(file, "file"));
  });
}

mpx_error_t mpx_checkpoint_load(const char* directory, mpx_adamw_t adamw, mpx_scaler_t scaler,
                                const mpx_named_buffer_t* buffers, size_t length,
                                mpx_manifest_t* manifest) {
  return guarded(__func__, [&] {
    Wanted wanted(manifest);
    std::vector<NamedBuffer> own;
    read_or_refuse(required(adamw, "adamw"), scaler, [&] {
      required(directory, "directory");
      own = named_buffers_of(buffers, length);
      wanted.allocate();
    });
    wanted.give({scaler != nullptr ? load_checkpoint(directory, adamw->adamw, scaler->scaler, own)
                                   : load_checkpoint(directory, adamw->adamw, own)});
  });
}

mpx_error_t mpx_checkpoint_inspect(const char* directory, mpx_comm_t comm,
                                   mpx_manifest_t* manifest) {
  return guarded(__func__, [&] {
    Wanted wanted(manifest);
    read_or_refuse(comm_of(comm), [&] {
      required(directory, "directory");
      required(manifest, "manifest");
      wanted.allocate();
    });
    if (auto found = inspect_checkpoint(directory, *comm->comm)) wanted.give({std::move(*found)});
  });
}

mpx_error_t mpx_manifest_get_info(mpx_manifest_t manifest, mpx_manifest_info_t* info) {
  return guarded(__func__, [&] {
    const CheckpointInfo& all = info_of(manifest);
    write_struct(info,
                 {0, all.format_version, all.ranks, all.has_scaler, all.parameters.size(),
                  all.buffers.size()},
                 "info");
  });
}

mpx_error_t mpx_manifest_get_buffer(mpx_manifest_t manifest, size_t index,
                                    mpx_stored_buffer_t* buffer) {
  return guarded(__func__, [&] {
    const CheckpointInfo::Entry& entry = entry_of(info_of(manifest).buffers, index);
    write_struct(buffer,
                 {0, entry.name.c_str(), entry.count, static_cast<int32_t>(entry.dtype),
                  entry.per_rank, entry.loadable},
                 "buffer");
  });
}

mpx_error_t mpx_manifest_parameter_name(mpx_manifest_t manifest, size_t index, const char** name) {
  return guarded(__func__, [&] {
    required(name, "name") = entry_of(info_of(manifest).parameters, index).c_str();
  });
}

void mpx_manifest_destroy(mpx_manifest_t manifest) { delete manifest; }
