"""With `@image` in its id, a request arrives as one with an image does. The rig has no processor.

The ids that stand for the image precede its prompt until tokensan has checked it.
"""

from array import array

from sglang_rig.faults import around


def install():
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs
    from sglang.srt.managers.scheduler import Scheduler

    def image():
        item = MultimodalDataItem(modality=Modality.IMAGE, hash=7, offsets=[(1, 2)])
        item.set_pad_value()
        inputs = MultimodalInputs([item], im_start_id=2000, im_end_id=-200)
        return inputs, array("q", [2000, item.pad_value, item.pad_value, -200])

    @around(Scheduler, "init_req_max_new_tokens")
    def attach(initialize, scheduler, req: Req):
        if "@image" in req.rid:
            req.multimodal_inputs, markers = image()
            req.origin_input_ids = markers + req.origin_input_ids
        return initialize(scheduler, req)

    @around(Scheduler, "_add_request_to_queue")
    def detach(add, scheduler, req, *args, **kwargs):
        if "@image" in req.rid and req.multimodal_inputs:
            _, markers = image()
            assert req.origin_input_ids[: len(markers)] == markers
            req.multimodal_inputs, req.origin_input_ids = None, req.origin_input_ids[len(markers) :]
        return add(scheduler, req, *args, **kwargs)
