"""Prints whether this GPU behaves as the emulator does on each point that it models. Run it on real hardware.

`python assumptions.py` checks them all, each in a process of its own. `python assumptions.py NAME` checks one, in this
process, which must have that assumption's variables.
"""

import ctypes
import json
import os
import subprocess
import sys
import time
import traceback
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import partial
from pathlib import Path

READER = Path(__file__).with_name("reader.py")
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
# A card ignores this. It keeps the emulator's fault in flight for as long as `_sleep` keeps a card's.
LATE = {"EMU_GPU_LAG": "1000", "EMU_GPU_LAG_MS": "60000"}
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, NOT_READY, ASSERT, NOT_PERMITTED = 1, 2, 201, 600, 710, 800
MIB = 1 << 20
VARIABLES = {}


def assumption(**variables):
    def register(check):
        VARIABLES[check.__name__] = variables
        return check

    return register


def error_of(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)
    return ""


def works(action):
    return not error_of(action)


def launch_bad_kernel():
    return F.embedding(bad_id, table)


def kill_context():
    assert not works(lambda: launch_bad_kernel().cpu())


def fall_behind():
    """Keeps the GPU busy for a third of a second or so, while the host queues more."""
    torch.cuda._sleep(500_000_000)


def numbers(start=0):
    return torch.arange(start, start + 4, dtype=torch.int32, device="cuda")


def address(tensor):
    return c_uint64(tensor.data_ptr())


def ask_reader(*request, **options):
    """What a process without torch gets: a value, or the driver's error code."""
    command = [sys.executable, "-S", READER, *map(str, request)]
    return json.loads(subprocess.check_output(command, **options))


def free_mib():
    return ask_reader("free") / MIB


def export(tensor):
    """The handle of the tensor's segment, and its offset there."""
    start, size, handle = c_uint64(), c_size_t(), ctypes.create_string_buffer(64)
    assert driver.cuMemGetAddressRange_v2(byref(start), byref(size), address(tensor)) == 0
    assert driver.cuIpcGetMemHandle(handle, start) == 0
    return handle.raw.hex(), tensor.data_ptr() - start.value


def handle_error(tensor):
    return driver.cuIpcGetMemHandle(ctypes.create_string_buffer(64), address(tensor))


def poll(query):
    """The first answer other than "not ready"."""
    deadline = time.monotonic() + 20
    while (answer := query()) == NOT_READY and time.monotonic() < deadline:
        time.sleep(0.001)
    return answer


def as_code(query):
    try:
        return 0 if query() else NOT_READY
    except RuntimeError as error:
        return ASSERT if "device-side assert" in str(error) else str(error)


@assumption()
def a_bad_launch_returns_normally():
    assert works(launch_bad_kernel)


@assumption(CUDA_LAUNCH_BLOCKING="1")
def a_bad_launch_raises_with_blocking_set_at_the_start():
    assert not works(launch_bad_kernel)


@assumption()
def blocking_set_late_does_nothing():
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    assert works(launch_bad_kernel)


@assumption()
def a_dead_context_gives_metadata_and_no_values():
    values = numbers()
    pointer, allocated = values.data_ptr(), torch.cuda.memory_allocated()
    kill_context()
    assert not works(values.cpu)
    assert (values.shape, values.dtype, values.device.type, values.data_ptr()) == ((4,), torch.int32, "cuda", pointer)
    assert torch.cuda.memory_allocated() >= allocated
    assert any(0 <= pointer - each["address"] < each["total_size"] for each in torch.cuda.memory_snapshot())


@assumption()
def a_dead_context_gives_the_generators_seed_and_not_its_state():
    generator = torch.cuda.default_generators[0].manual_seed(5)
    kill_context()
    assert generator.initial_seed() == 5
    assert not works(generator.get_state) and not works(generator.get_offset)


@assumption()
def a_dead_context_keeps_its_memory_until_a_reset():
    _held = torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")
    before = free_mib()
    kill_context()
    assert 0 < free_mib() < before + 512
    driver.cuDevicePrimaryCtxReset_v2(0)
    assert free_mib() > before + 512


@assumption()
def exec_frees_a_dead_contexts_memory():
    _held = torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")
    before = ask_reader("free")
    kill_context()
    free = f"int(subprocess.check_output([sys.executable, '-S', {str(READER)!r}, 'free']))"
    program = f"import subprocess, sys; assert {free} > {before + 512 * MIB}"
    os.execv(sys.executable, [sys.executable, "-S", "-c", program])


@assumption()
def a_dead_context_refuses_the_drivers_calls():
    values, spare = numbers(), c_uint64()
    assert driver.cuMemAlloc_v2(byref(spare), c_size_t(MIB)) == 0
    kill_context()
    assert (handle_error(values), driver.cuMemFree_v2(spare), driver.cuStreamQuery(None)) == (ASSERT,) * 3


@assumption()
def a_new_thread_has_no_current_context():
    from concurrent.futures import ThreadPoolExecutor

    def query_before_and_after():
        before, context = driver.cuStreamQuery(None), c_void_p()
        driver.cuDevicePrimaryCtxRetain(byref(context), 0)
        driver.cuCtxPushCurrent_v2(context)
        inside = driver.cuStreamQuery(None)
        driver.cuCtxPopCurrent_v2(byref(context))
        return before, inside, driver.cuStreamQuery(None)

    assert ThreadPoolExecutor().submit(query_before_and_after).result() == (INVALID_CONTEXT, 0, INVALID_CONTEXT)


@assumption()
def a_handle_taken_before_the_fault_opens_after_it_in_another_process():
    values = numbers()
    handle = export(values)
    values += 10
    kill_context()
    assert ask_reader("block", *handle) == [10, 11, 12, 13]


@assumption()
def a_handle_does_not_open_in_its_own_process():
    class Handle(ctypes.Structure):
        _fields_ = [("bytes", ctypes.c_ubyte * 64)]

    handle = Handle.from_buffer_copy(bytes.fromhex(export(table)[0]))
    assert driver.cuIpcOpenMemHandle_v2(byref(c_uint64()), handle, 1) != 0


@assumption()
def the_handle_of_a_freed_segment_does_not_open():
    handle = export(torch.ones(8 * MIB, dtype=torch.int32, device="cuda"))
    assert ask_reader("block", *handle) == [1] * 4
    torch.cuda.empty_cache()
    _successor = torch.full((8 * MIB,), 2, dtype=torch.int32, device="cuda")
    assert ask_reader("block", *handle) == NOT_PERMITTED


@assumption()
def the_reader_needs_room_for_a_context():
    handle = export(table)
    _ballast = torch.empty(torch.cuda.mem_get_info()[0] - 32 * MIB, dtype=torch.uint8, device="cuda")
    assert ask_reader("block", *handle) == OUT_OF_MEMORY


@assumption(**LATE)
def nothing_runs_behind_a_fault():
    changed, overwritten, pinned = numbers(), numbers(), torch.ones(4, dtype=torch.int32).pin_memory()
    changed.add_(1).mul(7)  # A card loads a kernel at its first launch, and may wait then.
    fall_behind()
    launch_bad_kernel()
    changed.add_(1)
    overwritten.copy_(pinned, non_blocking=True)
    made = changed * 1000
    handles = [export(each) for each in (changed, overwritten, made)]
    assert not works(torch.cuda.synchronize)
    changed, overwritten, made = (ask_reader("block", *handle) for handle in handles)
    assert changed == [1, 2, 3, 4] and overwritten == [0, 1, 2, 3]
    assert made not in ([1000, 2000, 3000, 4000], [2000, 3000, 4000, 5000])


@assumption(**LATE)
def a_stream_write_lands_only_before_the_fault():
    on_host, on_device = c_void_p(), c_uint64()
    assert driver.cuMemHostAlloc(byref(on_host), c_size_t(64), 3) == 0
    assert driver.cuMemHostGetDevicePointer_v2(byref(on_device), on_host, 0) == 0
    fall_behind()
    assert driver.cuStreamWriteValue32_v2(None, on_device, 1, 0) == 0
    launch_bad_kernel()
    assert driver.cuStreamWriteValue32_v2(None, on_device, 2, 0) == 0
    assert not works(torch.cuda.synchronize)
    assert c_uint32.from_address(on_host.value).value == 1


@assumption(**LATE)
def asking_the_stream_reveals_a_fault():
    fall_behind()
    assert driver.cuStreamQuery(None) == NOT_READY
    assert poll(lambda: driver.cuStreamQuery(None)) == 0
    fall_behind()
    launch_bad_kernel()
    assert not torch.cuda.current_stream().query()
    assert poll(lambda: as_code(torch.cuda.current_stream().query)) == ASSERT


@assumption(**LATE)
def asking_an_event_reveals_a_fault():
    earlier, later = torch.cuda.Event(), torch.cuda.Event()
    earlier.record()
    earlier.synchronize()
    fall_behind()
    launch_bad_kernel()
    later.record()
    assert earlier.query() and not later.query()
    assert poll(lambda: as_code(later.query)) == ASSERT


@assumption(**EXPANDABLE)
def an_expandable_segment_has_no_handle_but_its_page_is_exported_after_the_fault():
    values, page, descriptor = numbers(), c_uint64(), c_int()
    assert handle_error(values) == INVALID_VALUE
    kill_context()
    [segment] = torch.cuda.memory_snapshot()
    assert driver.cuMemRetainAllocationHandle(byref(page), c_void_p(segment["address"])) == 0
    assert driver.cuMemExportToShareableHandle(byref(descriptor), page, 1, c_uint64(0)) == 0
    offset = values.data_ptr() - segment["address"]
    assert ask_reader("page", descriptor.value, offset, pass_fds=[descriptor.value]) == [0, 1, 2, 3]


@assumption()
def the_generators_offset_advances_with_draws_and_determines_them():
    generator = torch.cuda.default_generators[0]
    offset, state = generator.get_offset(), generator.get_state()
    first = F.dropout(torch.rand(64, device="cuda"))
    assert generator.get_offset() > offset and not first.equal(F.dropout(torch.rand(64, device="cuda")))
    generator.set_offset(offset)
    assert first.equal(F.dropout(torch.rand(64, device="cuda")))
    generator.set_state(state)
    assert first.equal(F.dropout(torch.rand(64, device="cuda")))


@assumption()
def foreach_raises_the_version_and_fused_adamw_does_not():
    def raises_version(**kind):
        weight = torch.ones(4, device="cuda", requires_grad=True)
        weight.grad, version = torch.ones_like(weight), weight._version
        torch.optim.AdamW([weight], **kind).step()
        assert weight[0] < 1
        return weight._version > version

    assert raises_version(foreach=True) and not raises_version(fused=True)


@assumption()
def a_step_between_forward_and_backward_is_autograds_error():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)).cuda()
    loss = model(table).sum()
    loss.backward(retain_graph=True)
    torch.optim.Adam(model.parameters()).step()
    assert "modified by an inplace operation" in error_of(loss.backward)


@assumption()
def indices_may_be_on_the_cpu_and_the_indexed_tensor_or_the_values_may_not():
    on_cpu, rows = torch.ones(2, 2), torch.tensor([1, 0])
    assert table[rows].is_cuda and works(lambda: table.index_put_((rows,), table * 2))
    for index in rows.cuda(), rows.bool().cuda():
        assert "indices should be either on cpu or on the same device" in error_of(partial(on_cpu.__getitem__, index))
    assert "same device" in error_of(lambda: table.index_put_((rows.cuda(),), on_cpu))


@assumption()
def softmax_takes_half_to_float():
    for softmax in torch.softmax, torch.log_softmax:
        half = torch.tensor([0.5, 1, 2], dtype=torch.half, device="cuda", requires_grad=True)
        full = half.detach().cpu().float().requires_grad_()
        with torch.autocast("cuda"):
            found, expected = softmax(half, 0), softmax(full, 0)
        torch.autograd.backward([found[0], expected[0]])
        torch.testing.assert_close(found.cpu(), expected)
        torch.testing.assert_close(half.grad.cpu(), full.grad.half())


@assumption()
def rms_norm_has_the_cpus_gradient():
    def gradient(device):
        values = torch.tensor([1.0, 2, 4], device=device, requires_grad=True)
        F.rms_norm(values, (3,))[0].backward()
        return values.grad.cpu()

    torch.testing.assert_close(gradient("cuda"), gradient("cpu"))


@assumption()
def torchvisions_detection_kernels_agree_with_the_cpus():
    from torchvision import ops

    def results(device):
        boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [5, 5, 7, 7]], device=device)
        image = torch.linspace(0, 1, 256, device=device).reshape(1, 4, 8, 8).requires_grad_()
        found = [pool(image, [boxes], 2) for pool in (ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool)]
        found.append(ops.deform_conv2d(image, image[:, :2], image[:, :, :1, :1]))
        sum(each.sum() for each in found).backward()
        return [*found, image.grad, ops.nms(boxes, boxes[:, 3], 0.5)]

    torch.testing.assert_close(results("cuda"), results("cpu"), check_device=False, rtol=1e-2, atol=1e-3)


@assumption()
def ctc_loss_takes_lengths_from_the_cpu_except_under_a_dispatch_mode():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Bystander(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    scores, labels = torch.zeros(4, 1, 3, device="cuda").log_softmax(2), torch.tensor([[1, 2]], device="cuda")
    loss = partial(F.ctc_loss, scores, labels, torch.tensor([4]), torch.tensor([2]))
    assert works(loss)
    with Bystander():
        assert "wrapper_CUDA_Tensor__ctc_loss" in error_of(loss)


def check_all():
    differing = 0
    for name, variables in VARIABLES.items():
        command = [sys.executable, __file__, name]
        run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        print("DIFFERS" if run.returncode else "holds  ", name.replace("_", " "), flush=True)
        if run.returncode:
            differing += 1
            print(run.stdout or run.stderr[-1000:])
    return differing > 0


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(check_all())
    import torch
    from torch.nn import functional as F

    driver = ctypes.CDLL("libcuda.so.1")
    table, bad_id = torch.ones(2, 2, device="cuda"), torch.tensor([9], device="cuda")
    F.embedding(bad_id * 0, table).cpu()
    # A dead context can abort the interpreter's own exit.
    try:
        globals()[sys.argv[1]]()
    except (AssertionError, RuntimeError):
        print(traceback.format_exc(), flush=True)
        os._exit(1)
    os._exit(0)
