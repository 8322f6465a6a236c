from support import run_script

FRAMEWORKS = {"accelerate", "cv2", "datasets", "lightning", "monai", "pytorch_lightning"}
FRAMEWORKS |= {"torch_geometric", "torchdata", "transformers", "webdataset"}


def test_stoker_imports_no_framework(tmp_path):
    source = """
        import sys, stoker

        list(stoker.DataLoader(range(4), num_workers="auto"))
        stoker.patch()
        print(*sys.modules)
    """
    assert not FRAMEWORKS & set(run_script(tmp_path, source).split())
