// Runs a fused group by its generated kernel, or by its ATen form if no kernel can run here.

#pragma once

#include "runtime/executor/AtenForm.h"
#include "runtime/executor/KernelLibrary.h"
#include "runtime/executor/KernelUse.h"

namespace hp {

class FusedCall {
public:
  /// It keeps `report` up to date.
  FusedCall(const plan::FusedT &table, const Values &values, KernelLibrary &library, KernelUse use,
            KernelReport &report);

  void run();

private:
  /// Throws hp::Error with the reason if there is none.
  void chooseKernel(const plan::FusedT &table, const plan::PlanT &root, KernelLibrary &library);
  void runKernel();
  void runChecked();

  AtenForm form;
  std::vector<at::Tensor> operands, results;
  bool hasWork = false, isChecked;
  KernelReport &report;
  /// Both are null if it runs the ATen form.
  const plan::KernelT *kernel = nullptr;
  const KernelLibrary::Launch *launch = nullptr;
  std::vector<void *> addresses;
};

} // namespace hp
