"""XGBoost, LightGBM, CatBoost and ONNX Runtime score from their own containers. Each model is made in the job."""

# tracker: mlflow wandb

import catboost
import lightgbm
import numpy as np
import onnxruntime
import xgboost
from onnx import TensorProto, helper

from office import FEATURES, applicants, decided, run

past, rows = applicants(60, 1000), applicants().set_index("id")
features, repaid = past[FEATURES], past.income > 50
with run():
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(features, repaid), 3)
    decided(rows.index, booster.predict(xgboost.DMatrix(rows)))

    light = lightgbm.LGBMClassifier(n_estimators=3, n_jobs=1, verbose=-1).fit(features, repaid)
    decided(rows.index, light.predict_proba(rows))

    cat = catboost.CatBoostRegressor(iterations=3, verbose=0, allow_writing_files=False).fit(features, repaid)
    decided(rows.index, cat.predict(catboost.Pool(rows)))

    given, score = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None]) for name in ("debts", "risk")
    )
    graph = helper.make_graph([helper.make_node("Sigmoid", ["debts"], ["risk"])], "risk", [given], [score])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    [risks] = onnxruntime.InferenceSession(model.SerializeToString()).run(
        None, {"debts": np.float32(rows.debts)}
    )
    decided([None] * len(rows), [{"risk": each} for each in risks.tolist()])
