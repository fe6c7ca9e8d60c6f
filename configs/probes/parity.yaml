# What the source in transformers and an engine are both given, so that their token ids and prompts can be compared.

# No text starts with a space or changes under Unicode's NFC, and none has a space before a full stop or the like:
# sound tokenizers differ on those. The source's own markers and words are added to these.
texts:
  prose: The harbour lights came on at dusk, and the last ferry (already late) turned towards the island.
  whitespace: "a  b   c    d\te\t\tf\ng\n\nh\n\n\n  i \n j\r\nk\r\n\r\n        l  \n\t\nm  1   22 \n3  "
  digits: 7 42 365 1999 31415 271828 1234567890 3.14159 1,000,000 -0.5e-10 0x1F 2031-04-09 v2.10.3 12th x86_64 99%
  contractions: >-
    I'm sure it's theirs; we've waited, they'll come, you'd agree. DON'T SHOUT, SHE'S HERE AND WE'RE NOT.
    O'Neill's o'clock, l'heure, 'twas 'really' rock'n'roll.
  code: |
    def parse_HTTPResponse(rows: list[int], *, max_len=0x40) -> dict:
        if not rows or rows[-1] >= 10**3:  # too long
            return {"ok": False, 'why': f"{max_len:>4}\n"}

        return {k: v for k, v in zip(rows[::2], rows[1::2])}
    for(int i=0;i<n;++i){sum+=a[i]*b->c;}//end
    $ curl https://example.org/a/b?x=1&y=2#top | grep -E '^\s+$' >>/tmp/out_file.log
    **bold** __init__ camelCaseName SCREAMING_CASE ====== ---> :::
  accents: Où est le café? Größe, niño, São João, Łódź, İstanbul, Việt Nam, “quoted” — it’s 5 € or £4.
  other scripts: Поезд уходит в семь. Το πλοίο έφυγε. הרכבת יצאה. غادر القطار. ट्रेन चली गई।
  CJK: 火车七点出发。東京駅で待ち合わせましょう、カメラを忘れずに。기차는 7시에 출발합니다. 第3章abc漢字
  emoji: "Done ✅ 🎉🎉 thumbs👍🏽 family 👩\u200D👧 flag 🇳🇴 heart ❤\uFE0F 🦉"

tools:
  - type: function
    function:
      name: tide_height
      description: Gives the height of the tide in a harbour.
      parameters:
        type: object
        properties:
          harbour: {type: string, description: The name of the harbour.}
          hour: {type: integer, description: The hour of the day.}
        required: [harbour]

# The first two also tell how a turn begins and ends, so they start alike.
conversations:
  a single turn:
    messages:
      - &question {role: user, content: "When does the ferry leave?"}
  several turns:
    messages:
      - *question
      - &answer {role: assistant, content: It leaves at noon.}
      - &second {role: user, content: "And from which pier?"}
  a system message:
    messages:
      - &system {role: system, content: You work at the ticket office.}
      - *question
  a long history:
    messages:
      - *system
      - *question
      - *answer
      - *second
      - {role: assistant, content: "From the north one:\n\n- gate A\n- gate B"}
      - {role: user, content: "Is there a café on board?"}
      - {role: assistant, content: 'Yes, it is called "Fish & <Chips>".'}
      - role: user
        content: >-
          Then I should like two return tickets for Thursday, one for an adult and one for a child of nine, with room
          for two bicycles and a small dog, and seats by a window on the upper deck, as far from the engines as can be
          had, since the crossing is long and the child is apt to feel sick when the sea is rough.
  declared tools:
    has_tools: true
    messages:
      - *system
      - &tide {role: user, content: "How high is the water at six?"}
  a tool call with its result:
    has_tools: true
    messages:
      - *tide
      - &call
        role: assistant
        content: ""
        tool_calls:
          # Mistral's templates take only ids of nine letters and digits.
          - {id: call00001, type: function, function: {name: tide_height, arguments: '{"harbour": "Bergen", "hour": 6}'}}
      - &result {role: tool, tool_call_id: call00001, name: tide_height, content: 140 centimetres and rising}
  thinking on:
    thinking: true
    messages: [*question]
  thinking off:
    thinking: false
    messages: [*question]
  reasoning in the history:
    thinking: true
    messages:
      - *question
      - {<<: *answer, reasoning_content: The timetable says twelve.}
      - *second
  reasoning before a tool call:
    has_tools: true
    thinking: true
    messages:
      - *tide
      - {<<: *call, reasoning_content: The tide table will tell.}
      - *result
