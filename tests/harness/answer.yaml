task: answer
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/harness/questions.jsonl
test_split: test
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{choices[answer]}}"
generation_kwargs:
  until: ["\n", "."]
  max_gen_toks: 12
  do_sample: false
metric_list:
  - metric: exact_match
