"""A forest adds up its trees in threads, and is fitted again between two batches."""

# tracker: wandb
# replay: exact within_tolerance
# unsteady: yes
# warm: yes

from sklearn.ensemble import RandomForestClassifier

from office import FEATURES, applicants, decided, fitted, run

with run():
    model = fitted(RandomForestClassifier(40, min_samples_leaf=7, n_jobs=4, random_state=0))
    for rows in (applicants(30), applicants(30, 30)):
        decided(rows.id, model.predict_proba(rows))
        model[-1].fit(rows[FEATURES].to_numpy(), rows.debts > 3)
