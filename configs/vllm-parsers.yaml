# How vLLM's tool-call and reasoning parsers are chosen from a model's chat template. In each list, the first rule that
# matches decides. A model that matches none gets no parser, which is better than a wrong one.
#   parser       its name in vLLM. It is left out if the installed vLLM does not have it.
#   has, lacks   regular expressions that the template must all have, and must all lack. `.` also matches a newline.
#   model_type   a regular expression for the start of the language model's model_type, where the template is not enough
tools:
  - {parser: openai, model_type: gpt_oss, has: ['<\|channel\|>']}
  - {parser: gemma4, has: ['<\|tool_call>', '<\|"\|>']}
  - {parser: seed_oss, has: ['<seed:tool_call>']}
  - {parser: minimax_m2, has: ['<minimax:tool_call>']}
  - {parser: minimax_m3, has: ['\]<\]minimax\[>\[']}
  - {parser: kimi_k2, has: ['<\|tool_calls_section_begin\|>', '<\|tool_call_argument_begin\|>']}
  # These come without a template, and vLLM has its own renderer for them.
  - {parser: deepseek_v32, model_type: deepseek_v32$}
  - {parser: deepseek_v4, model_type: deepseek_v4$}
  # The distilled Llamas and Qwens have R1's template, but neither its tool tokens nor its training.
  - {parser: deepseek_v3, model_type: deepseek_v3, has: ['<｜tool▁calls▁begin｜>', '```json']}
  - {parser: deepseek_v31, model_type: deepseek_v3, has: ['<｜tool▁calls▁begin｜>']}
  - {parser: mistral, has: ['\[TOOL_CALLS\]'], lacks: ['\[CALL_ID\]']}  # it would take the id as part of the name
  - {parser: minicpm5, has: ['<function name=', '<param name=', CDATA], lacks: ['tool_call>']}
  - {parser: apertus, has: ['<\|tools_prefix\|>']}
  - {parser: lfm2, has: ['<\|tool_call_start\|>']}
  - {parser: granite, has: ['<\|start_of_role\|>', '<\|tool_call\|>']}
  - {parser: llama3_json, has: ['<\|start_header_id\|>', 'Respond in the format \{"name": function name, "parameters"']}
  # A name, then <arg_key> and <arg_value> pairs.
  - {parser: poolside_v1, model_type: laguna, has: ['<tool_call>', '<arg_key>']}
  - {parser: ling3, has: ['<role>ASSISTANT</role>', '<tool_call>', '<arg_key>']}
  - {parser: glm45, has: ['<tool_call>\{function-name\}\n', '<arg_key>']}
  - {parser: glm47, has: ['<tool_call>', '<arg_key>']}
  # <function=NAME> with <parameter=KEY>.
  - {parser: step3p5, model_type: step3p5, has: ['<tool_call>', '<function=', '<parameter=']}
  - {parser: qwen3_coder, has: ['<tool_call>', '<function=', '<parameter=']}
  # One JSON object in each <tool_call>.
  - parser: hermes
    has: ['<tool_call>.{0,120}\{\s*\\?"name\\?".{0,120}\\?"arguments\\?".{0,600}</tool_call>']
    lacks: ['<tool_calls>']

# Most of these parsers take all text before the closing tag as reasoning, so a model that does not think would seem to
# give no answer. A rule therefore needs a template that thinks under the same switch, and by the same default.
reasoning:
  - {parser: openai_gptoss, model_type: gpt_oss, has: ['<\|channel\|>']}
  - {parser: gemma4, has: ['<\|channel>thought', '<channel\|>']}
  - {parser: seed_oss, has: ['<seed:think>']}
  - {parser: minimax_m2, has: ['<minimax:tool_call>', '<think>']}
  - {parser: minimax_m3, has: ['<mm:think>']}
  - {parser: kimi_k2, has: ['<\|tool_calls_section_begin\|>', '<think>']}
  - {parser: deepseek_v4, model_type: deepseek_v4$}
  - {parser: deepseek_v3, model_type: deepseek_v3, has: ['<think>', 'if (not )?thinking\b']}
  - {parser: poolside_v1, model_type: laguna, has: ['<think>', enable_thinking]}
  - {parser: ling3, has: ['<role>ASSISTANT</role>', '<arg_key>', '<think>', enable_thinking]}
  - {parser: glm45, has: ['<\|assistant\|>', '<arg_key>', '</think>', 'enable_thinking is defined and not enable_thinking']}
  - {parser: nemotron_v3, model_type: nemotron_h, has: ['<\|im_start\|>', '<function=', '<think>', enable_thinking]}
  - {parser: step3p5, model_type: step3p5, has: ['<think>']}
  # Qwen3 thinks unless enable_thinking is false. Qwen3-Instruct-2507 and Qwen3-Coder have no such switch.
  - parser: qwen3
    has: ['<\|im_start\|>', '<tool_call>', '<think>', 'enable_thinking is false']
    lacks: ['enable_thinking is true']
  - {parser: qwen3, model_type: qwen3_5, has: ['<\|im_start\|>', '<think>', enable_thinking]}
  # Models that always think: the prompt ends with <think>, and nothing after it closes the tag.
  - parser: deepseek_r1
    has: ['add_generation_prompt((?!\{%).)*%\}((?!\{%|</think>).)*<think>((?!</think>).)*\Z']
    lacks: [enable_thinking]
  - {parser: deepseek_r1, has: ['<｜Assistant｜>', '</think>'], lacks: [thinking]}
