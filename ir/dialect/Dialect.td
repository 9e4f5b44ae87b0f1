// The hp dialect, with its attributes and types.

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/TensorEncoding.td"

def HP_Dialect : Dialect {
  let name = "hp";
  let cppNamespace = "::hp";
  let summary = "One training step, and how it is divided over a mesh";
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
  let hasOperationAttrVerify = 1;
  let extraClassDeclaration = [{
    void registerAttributesAndTypes();
  }];
}

class HP_Attr<string name, string attrMnemonic, list<Trait> traits = []>
    : AttrDef<HP_Dialect, name, traits> {
  let mnemonic = attrMnemonic;
}

class HP_Reference<string type> : AttrParameter<type, "", "const " # type # " &">;

def HP_MeshAttr : HP_Attr<"Mesh", "mesh"> {
  let summary = "Named axes, outermost first: `#hp.mesh<dp(2), fsdp(4)>`";
  let parameters = (ins HP_Reference<"::hp::Mesh">:$value);
  let hasCustomAssemblyFormat = 1;
}

def HP_PlacementAttr : HP_Attr<"Placement", "placement",
    [DeclareAttrInterfaceMethods<VerifiableTensorEncoding>]> {
  let summary = "The encoding of a tensor that is not replicated";
  let description = [{
    `tensor<8x16xf32, #hp.placement<[dp(2) * 4, 16], sum [tp(2)]>>` has its rows split along `dp`,
    and is a sum of terms along `tp`. The type's own shape is the global one.
  }];
  let parameters = (ins HP_Reference<"::hp::Placement">:$value);
  let hasCustomAssemblyFormat = 1;
}

def HP_ExtentAttr : HP_Attr<"Extent", "extent"> {
  let summary = "A size that differs between ranks: `#hp.extent<tp(4) * 26 of 101>`";
  let parameters = (ins HP_Reference<"::hp::Dimension">:$value);
  let hasCustomAssemblyFormat = 1;
}

def HP_OperandAttr : HP_Attr<"Operand", "operand"> {
  let summary = "Stands for an operand among the arguments of an `hp.aten`";
  let parameters = (ins "unsigned":$index);
  let assemblyFormat = "`<` $index `>`";
}

def HP_MemberAttr : HP_Attr<"Member", "member"> {
  let summary = "A parameter in a bucket: its names, its element offset, and its type";
  let parameters = (ins "::mlir::ArrayAttr":$names, "int64_t":$offset,
                        "::mlir::RankedTensorType":$tensorType);
  let assemblyFormat = "`<` $names `at` $offset `:` $tensorType `>`";
}

def HP_PendingType : TypeDef<HP_Dialect, "Pending"> {
  let mnemonic = "pending";
  let summary = "The result of a collective that is still in flight";
  let parameters = (ins "::mlir::RankedTensorType":$tensor);
  let assemblyFormat = "`<` $tensor `>`";
}
