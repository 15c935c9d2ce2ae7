task: choose
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/harness/questions.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
