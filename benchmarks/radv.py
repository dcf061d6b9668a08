"""Creates a pipeline for each SPIR-V file. wgpu cannot open a device that only compiles."""

import os
import struct
import sys
from pathlib import Path

import vulkan as vk

OP_VARIABLE, OP_STORE, OP_DECORATE, OP_CONSTANT_NULL = 59, 62, 71, 46
BINDING, UNIFORM, WORKGROUP = 33, 2, 4


def instructions(binary):
    words, at = struct.unpack(f"<{len(binary) // 4}I", binary), 5
    while at < len(words):
        count, op = divmod(words[at], 1 << 16)
        yield op, words[at + 1 : at + count], binary[4 * at : 4 * (at + count)]
        at += count


def create_pipeline(device, binary):
    parts = list(instructions(binary))
    spaces = {x[1]: x[2] for op, x, _ in parts if op == OP_VARIABLE}
    zeros = {x[1] for op, x, _ in parts if op == OP_CONSTANT_NULL}
    # naga-cli zeroes workgroup memory, which wgpu leaves out.
    code = binary[:20] + b"".join(
        raw
        for op, x, raw in parts
        if op != OP_STORE or spaces.get(x[0]) != WORKGROUP or x[1] not in zeros
    )
    kinds = {UNIFORM: vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER}
    bindings = [
        vk.VkDescriptorSetLayoutBinding(
            x[2],
            kinds.get(spaces[x[0]], vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER),
            1,
            vk.VK_SHADER_STAGE_COMPUTE_BIT,
        )
        for op, x, _ in parts
        if op == OP_DECORATE and x[1] == BINDING
    ]
    group = vk.vkCreateDescriptorSetLayout(
        device, vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings), None
    )
    layout = vk.vkCreatePipelineLayout(
        device, vk.VkPipelineLayoutCreateInfo(pSetLayouts=[group]), None
    )
    module = vk.vkCreateShaderModule(
        device, vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code), None
    )
    entry = vk.ffi.new("char[]", b"main")
    stage = {
        "sType": vk.VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
        "stage": vk.VK_SHADER_STAGE_COMPUTE_BIT,
        "module": module,
        "pName": entry,
    }
    fields = {
        "sType": vk.VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        "stage": stage,
        "layout": layout,
    }
    info, made = vk.ffi.new("VkComputePipelineCreateInfo *", fields), vk.ffi.new("VkPipeline *")
    assert vk.lib.vkCreateComputePipelines(device, vk.ffi.NULL, 1, info, vk.ffi.NULL, made) == 0


def main():
    application = vk.VkApplicationInfo(apiVersion=vk.VK_MAKE_VERSION(1, 3, 0))
    instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
    (adapter,) = vk.vkEnumeratePhysicalDevices(instance)
    creation = vk.VkDeviceCreateInfo(
        pQueueCreateInfos=[vk.VkDeviceQueueCreateInfo(pQueuePriorities=[1.0])],
        pEnabledFeatures=vk.vkGetPhysicalDeviceFeatures(adapter),
    )
    device = vk.vkCreateDevice(adapter, creation, None)
    for path in sys.argv[1:]:
        create_pipeline(device, Path(path).read_bytes())
    os._exit(0)  # such a device cannot be torn down


if __name__ == "__main__":
    main()
