# What every file is asked. A chat model gets `ask`; a model without a chat template continues `lead`, always sampled.
# Half are greedy and half sampled: flat logits show as a flood in the first kind, and as garbage in the second.
probes:
  - name: sky
    ask: Why is the sky blue? Answer in a few sentences.
    lead: On a clear day the sky looks blue because
  - name: story
    ask: Write a short story about a fox who finds a key.
    lead: Early one morning a young fox found a small brass key in the snow. She
    temperature: 0.7
  - name: capital
    ask: What is the capital of France?
    lead: Paris, the capital of France, is known for
  - name: letter
    ask: Write a polite email that asks a colleague to move a meeting to Thursday.
    lead: Dear colleague, I am writing to ask whether we could move our meeting, since
    temperature: 0.7
  - name: tea
    ask: How do I make a good cup of tea?
    lead: To make a good cup of tea, you should first
  - name: travel
    ask: Suggest what to do on a rainy weekend in a small town.
    lead: When it rains all weekend in our small town, most people
    temperature: 0.7
  - name: arithmetic
    ask: A box holds 12 eggs. How many eggs are in 3 boxes?
    lead: The farmer packs twelve eggs in each box, and on market days he
  - name: plants
    ask: Explain to a child how plants get their food.
    lead: Unlike animals, green plants make their own food. They
    temperature: 0.7
  - name: code
    ask: Write a Python function that returns the largest number in a list.
    lead: Python is a programming language that is often used for
  - name: history
    ask: Why did people begin to build cities near rivers?
    lead: The first cities grew up along great rivers, where
    temperature: 0.7
  - name: translate
    ask: 'Translate into French: "The garden is quiet in the evening."'
    lead: Translating a novel from one language into another is hard because
  - name: advice
    ask: I keep forgetting people's names. What can I do about it?
    lead: Many people find it hard to remember names, but researchers say that
    temperature: 0.7
  - name: summary
    ask: 'Summarise in one sentence: "The bridge was closed in May after engineers found cracks. Repairs took four months, and a ferry ran in the meantime."'
    lead: The bridge was closed in May after engineers found cracks in two pillars. City officials said
  - name: compare
    ask: What is the difference between a violin and a guitar?
    lead: The violin and the guitar both have strings, but
    temperature: 0.7
  - name: greeting
    ask: Hello! How are you today?
    lead: '"Good morning," said the old baker as he opened the door, and'
  - name: ocean
    ask: Describe the ocean at night.
    lead: Late that night the ship left the harbour, and the ocean
    temperature: 0.7
  # Only for a model with a projector. The picture is a red disc.
  - name: picture
    ask: What do you see in this picture?
    lead: This picture shows
    image: data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAMAAACdt4HsAAAABlBMVEX////cFBTlJRwCAAAAZElEQVR42u3WMQ7AIBDEQPz/T9OmQIHIJ4LQur8pYVtL6fZ45q6/G4yz98sCKIH37P1csAA4AZwAUrAASOF3AKQQIECAa96DAx5V/y/4n+mAz9XvA79QCjaSX2l+JxYs1ZT21gFVGAXqOMmP2AAAAABJRU5ErkJggg==
