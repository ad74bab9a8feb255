//! The stress tests, in one program so that they link once.

mod model;

/// Runs the calling test in a child process whose CANN is the stand-in.
fn on_ascend(test: impl FnOnce(ctxrt_ascend_standin::Control)) {
    let library = ctxrt_ascend_standin::library_path();
    let environment = [("CTXRT_ASCEND_LIBRARY", library.as_os_str()), ("CTXRT_DEVICE", "ascend:0".as_ref())];
    ctxrt_cuda_standin::in_child_with(&environment, || test(ctxrt_ascend_standin::Control::load()));
}
