#include "python/native/module_proxy.hpp"

namespace stretto::python {

void ModuleProxy::add_parameter(const std::string& name, const at::Tensor& parameter) {
  register_parameter(name, parameter, parameter.requires_grad());
}

void ModuleProxy::add_buffer(const std::string& name, const at::Tensor& buffer) {
  register_buffer(name, buffer);
}

void ModuleProxy::add_child(const std::string& name, std::shared_ptr<ModuleProxy> child) {
  register_module(name, std::move(child));
}

std::optional<detail::ShardSpec> ModuleProxy::shard_spec_of(const std::string& parameter) const {
  const auto found = specs_.find(parameter);
  return found == specs_.end() ? std::nullopt : std::optional(found->second);
}

Tensors UnitProxy::call(bool is_training, const std::function<Tensors(bool)>& body) {
  const auto engine = UnitBase::engine_.lock();
  if (!engine) return body(false);
  Tensors outputs;
  engine->call(UnitBase::number_, is_training,
               [&](bool recomputes) { return detail::tensors_in(outputs = body(recomputes)); });
  return outputs;
}

void UnitProxy::run_again(const std::function<void()>& forward) {
  const auto engine = UnitBase::engine_.lock();
  engine ? engine->run_again(UnitBase::number_, forward) : forward();
}

void UnitProxy::prepare_second_call() {
  if (const auto engine = UnitBase::engine_.lock()) engine->prepare_second_call(UnitBase::number_);
}

// The norm computes with this module's tensors, and registers none under its own name.
void NormProxy::configure(std::int64_t features, double eps, std::optional<double> momentum) {
  auto options = torch::nn::BatchNormOptions(features).eps(eps).momentum(momentum);
  norm_ = register_module("synchronised", std::make_shared<SyncBatchNormImpl>(
                                              options.affine(false).track_running_stats(false)));
  auto own = named_parameters(/*recurse=*/false);
  own.update(named_buffers(/*recurse=*/false));
  for (const auto& [name, place] : {std::pair{"weight", &norm_->weight},
                                    {"bias", &norm_->bias},
                                    {"running_mean", &norm_->running_mean},
                                    {"running_var", &norm_->running_var},
                                    {"num_batches_tracked", &norm_->num_batches_tracked}}) {
    if (const at::Tensor* tensor = own.find(name)) *place = *tensor;
  }
  norm_->options.track_running_stats(norm_->running_mean.defined());
}

at::Tensor NormProxy::normalise(const at::Tensor& input, std::optional<double> momentum) {
  norm_->train();
  norm_->options.momentum(momentum);
  return norm_->forward(input);
}

}  // namespace stretto::python
