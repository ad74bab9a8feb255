//! Loading, the forms of a launch, and the library as a whole.

use std::ptr::{from_ref, null};

use crate::support::*;

const COUNTER: &str = ".version 7.0\n.target sm_70\n.address_size 64\n.global .u32 calls;
.visible .entry count(.param .u64 to) {
    .reg .u32 %calls; .reg .u64 %to;
    ld.param.u64 %to, [to]; atom.global.add.u32 %calls, [calls], 1; st.u32 [%to], %calls; ret;
}";

#[test]
fn every_function_is_exported() {
    let names = "ModuleLoad ModuleLoadJIT ModuleUnload ModuleGetFunction LaunchKernel StreamCreate StreamDestroy \
        StreamSynchronize StreamWaitEvent EventCreate EventDestroy EventSynchronize EventRecord MemAlloc MemFree \
        Memcpy Memset32 Memset16 MemHostRegister MemHostRegisterMemRef MemHostUnregister MemHostUnregisterMemRef \
        SetDefaultDevice LaunchClusterKernel TensorMapEncodeTiled TensorMapEncodeTiledMemref CreateSparseEnv \
        DestroySparseEnv CreateDnVec DestroyDnVec CreateDnMat DestroyDnMat CreateCoo CreateCooAoS CreateCsr CreateCsc \
        CreateBsr DestroySpMat SpMVBufferSize SpMV SpMMBufferSize SpMM SDDMMBufferSize SDDMM SpGEMMCreateDescr \
        SpGEMMDestroyDescr SpGEMMWorkEstimation SpGEMMCompute SpGEMMCopy SpMatGetSize SetCsrPointers CreateSparseLtEnv \
        DestroySparseLtEnv CreateCuSparseLtDnMat DestroyCuSparseLtDnMat CusparseLtCreate2To4SpMat \
        DestroyCuSparseLtSpMat CuSparseLtSpMMBufferSize CuSparseLtSpMM LaunchKernelCooperative";
    for name in names.split_whitespace() {
        assert!(unsafe { LIBRARY.get::<*const ()>(format!("mgpu{name}").as_bytes()) }.is_ok(), "mgpu{name} is missing");
    }
}

#[test]
fn closing_the_library_does_not_unload_it() {
    succeeds(|| unsafe {
        use libloading::os::unix::Library;
        drop(Library::new(library_path()).unwrap());
        Library::open(Some(library_path()), libc::RTLD_NOW | libc::RTLD_NOLOAD).unwrap();
    });
}

#[test]
fn a_module_keeps_its_globals_for_one_load() {
    succeeds(|| {
        let calls = cell(false);
        for _ in 0..2 {
            let [first, second] = [COUNTER; 2].map(load);
            let counts = [first, first, second, first].map(|module| {
                launch(function(module, c"count"), 0, [calls]);
                download(calls, 1, 0)[0]
            });
            assert_eq!(counts, [0, 1, 0, 2]);
            [first, second].into_iter().for_each(mgpuModuleUnload);
        }
    });
}

#[test]
fn an_image_loads_with_or_without_its_size_and_may_be_unloaded_while_it_runs() {
    succeeds(|| {
        let (image, result) = (format!("{KERNELS}\0"), cell(false));
        for (value, size) in (1..).zip([0, KERNELS.len(), image.len()]) {
            let module = mgpuModuleLoad(image.as_ptr(), size);
            launch(function(module, c"put"), 0, [result, value, A_WHILE / 10]);
            mgpuModuleUnload(module);
            assert_eq!(download(result, 1, 0), [value as u32]);
        }
    });
}

#[test]
fn a_launch_may_be_packed_or_cooperative() {
    succeeds(|| {
        let ([put, _], result) = (kernels(), cell(false));
        let (block, bytes) = ([result, 7, 0], 24usize);
        let extra = [1, from_ref(&block).expose_provenance(), 2, from_ref(&bytes).expose_provenance(), 0];
        mgpuLaunchKernel(put, 1, 1, 1, 1, 1, 1, 0, 0, null(), extra.as_ptr(), 0);
        assert_eq!(download(result, 1, 0), [7]);

        let values = [result, 8, 0];
        let pointers = values.each_ref().map(from_ref);
        mgpuLaunchKernelCooperative(put, 2, 1, 1, 0, 0, 0, 1, 1, 1, 0, 0, pointers.as_ptr(), null());
        assert_eq!(download(result, 1, 0), [8]);
    });
}

#[test]
fn launches_are_logged_on_request() {
    succeeds_with(&[("MLIR_CUDA_DEBUG", "1")], &["launching put"], || launch(kernels()[0], 0, [cell(false), 1, 0]));
}

#[test]
fn the_timeline_names_kernels_however_the_program_ends() {
    for is_stopped in [false, true] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let program = || {
            let ([put, _], result) = (kernels(), cell(false));
            for _ in 0..20 {
                let stream = mgpuStreamCreate();
                launch(put, stream, [result, 1, 0]);
                mgpuStreamSynchronize(stream);
                mgpuStreamDestroy(stream);
            }
            mgpuMemFree(result + usize::from(is_stopped), 0);
        };
        let Some(outcome) = run(&[("CTXRT_TRACE", file.path().to_str().unwrap())], program) else { continue };
        assert_eq!(outcome.status, Some(is_stopped.into()), "{}", outcome.stderr);
        let trace: serde_json::Value = serde_json::from_reader(file).unwrap();
        let launches: Vec<_> = trace["traceEvents"].as_array().unwrap().iter().filter(|e| e["name"] == "put").collect();
        assert_eq!(launches.len(), 20);
        assert!(launches.iter().all(|event| event["tid"] == launches[0]["tid"]), "a pooled stream is one track");
    }
}
