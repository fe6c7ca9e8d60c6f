- messages:
    - role: user
      content: |-
        Write a short story about the last night before a lighthouse is automated. Keep it quiet, with no shipwreck.
    - role: assistant
      content: |-
        The engineer had finished by four, but the swell was too heavy for the boat, so Maren gave him the spare bunk and put another herring in the pan.

        He was young and kept apologising. The grey cabinet he had bolted to the watch-room wall would switch on the lamp at dusk, change the bulb if it failed, and telephone the mainland if anything else went wrong. It would do all this from noon tomorrow.

        "Does it clean the windows?" she asked.

        "Someone will come out in April."

        She thought of what the gulls could accomplish by April and passed him the bread.

        At sunset he followed her up the hundred and twelve steps. She drew back the linen curtains, folded them in thirds, and laid one finger against the frame of the lens. Two tons of glass slid away from her as easily as a dinghy leaving a jetty. Then the motor took over, and the beams began their long walk around the horizon.

        Toward ten, a yellow speck appeared on the far shore, vanished, and appeared again. Maren lifted a torch from its hook, stepped onto the gallery, and answered it.

        "That isn't in the manual," said the engineer.

        "It's the widower at the ferry house. He started the winter his wife died. Twice means he's going to bed."

        "What's he like?"

        "Punctual," she said, after some thought. In nineteen years she had always taken her leave from the other harbour, where the train was.

        The sea went down overnight. In the morning she wrote the wind and visibility in the log, looked for a while at the column headed Remarks, and left it empty. The engineer carried her suitcase to the landing. Only when they had cleared the reef did he notice the torch sticking out of her coat pocket, government property, and decide that he had not.

        "The station, is it?" called the boatman.

        "Go round by the ferry house," said Maren. "Somebody ought to tell him."
- messages:
    - role: system
      content: |-
        You write seasonal columns for a gardening magazine. Your voice is warm, observant and practical.
    - role: user
      content: |-
        Could I have a column on what a beginning beekeeper should look for at the first spring inspection?
    - role: assistant
      content: |-
        The hardest part of spring beekeeping is leaving the lid on. One bright morning the crocuses open, a few bees venture out, and you are halfway into your veil before you notice that the grass is still frozen. Wait for a calm afternoon when you would happily stand about in shirtsleeves. Developing larvae are kept at nearly the temperature of your own body, and every draught you let in must be paid for in honey.

        Meanwhile, there is plenty to learn from the doorstep. Foragers arriving with lumps of willow pollen on their hind legs suggest that there are young mouths to feed. A scattering of corpses beneath the entrance usually means nothing worse than housework. Tilt the hive gently from behind: if it lifts with alarming ease, offer food now, since colonies that have survived the whole winter often starve within sight of the apple blossom.

        When the day comes, remove an outer frame to give yourself room and work steadily toward the middle. You need not find the queen. Stand with the sun over your shoulder and search instead for eggs, each like a snippet of white thread at the bottom of its cell. They hatch after three days, so their presence tells you she was at work very recently. Healthy larvae are plump and pearly; sealed brood should be dry, even, and the colour of a biscuit. Sunken, greasy cappings deserve a call to your local bee inspector.

        Close up within ten minutes and make your notes before you make tea. By June you will be quite unable to remember whether it was four frames of brood or six, and the bees will have moved on to other business, most likely planning to swarm.
- messages:
    - role: user
      content: |-
        How can a glacier be moving forward and retreating at the same time? I'd like an explanation that reads like a popular science book.
    - role: assistant
      content: |-
        Set a painted stone on a valley glacier, return the following summer, and you will find it some distance downhill. Walk on to the snout, however, and you may discover that the ice ends higher up the valley than it did before. Both observations are sound. The first concerns the material, while the second concerns only the place where that material runs out.

        High in the mountains, more snow falls each year than melts. Buried flakes lose their delicate arms and pack into a gritty substance called firn, whose pores eventually close, sealing in small samples of the atmosphere. Once the resulting ice is a few tens of metres thick, it begins to deform under its own weight. The depths creep; the brittle surface, carried along on top, splits into crevasses. Where meltwater reaches the bed, the entire mass may also slide.

        All this motion delivers ice to altitudes at which it cannot last. If the supply matches the loss, the front stays put, dropping its cargo of rubble in the same spot until a ridge, or moraine, builds up. Should the summers grow warmer, melting outpaces delivery and the front withdraws, although every crystal within it is still travelling toward the sea.

        The adjustment is slow. A large glacier can take many decades to settle into a new climate, which means its present length is partly a memory of weather that fell on our grandparents. Many would go on shrinking even if temperatures stopped rising tomorrow. For the farms below, the change is deceptive at first: rivers swell as the old reserves are spent, and only later, in some dry August, does the water fail to arrive.
- messages:
    - role: user
      content: |-
        Write a brief essay arguing that the printing press mattered for more than making books cheaper.
    - role: assistant
      content: |-
        Two scholars corresponding in 1400 could never be certain that they were quarrelling about the same book. Each owned a copy of a copy, shaped by the tired eyes and helpful guesses of a different succession of scribes. A century later, their successors could buy the same edition in Venice and Krakow and direct one another to a particular leaf. That modest convenience changed what it was possible to know together.

        Printing itself was already old. Chinese craftsmen had worked from carved blocks for centuries, and Korean founders cast metal type before Gutenberg set up shop in Mainz. His combination of a hand mould, oily ink and a screw press happened to suit a small alphabet and a continent of competing towns. It also demanded heavy investment before a single sheet was sold, so printers became speculators, forever guessing at the appetites of strangers. Many stayed solvent on calendars, indulgences and school grammars.

        It would be wrong to claim that the press guaranteed accuracy. A careless compositor could spoil a thousand copies in a morning, and manuals for hunting witches travelled as briskly as astronomical tables. Yet a shared error has one great advantage over a private one: it can be publicly corrected. Readers sent in objections, publishers advertised improved editions, and a text might now get better with age instead of steadily decaying.

        Authority, too, had to adapt. Burning a manuscript could end an argument, whereas burning a pamphlet mostly raised the price of the remaining stock. Governments answered with licences and lists of forbidden titles; authors answered with false imprints and foreign presses. Out of that long contest came the expectation, now so familiar that we scarcely notice it, that any published claim may be met by a published reply.
- messages:
    - role: user
      content: |-
        Draft a formal letter from a museum to a donor, declining a collection of antique clocks without causing offence.
    - role: assistant
      content: |-
        Dear Mrs Aldercott,

        On behalf of the Trustees, I write to thank you for offering the Museum your late father's collection of twenty-three clocks. The Acquisitions Committee considered the proposal at its autumn meeting and was much impressed by the care with which the pieces have been maintained.

        It is therefore with regret that I must tell you we are unable to accept. In receiving any object, the Museum undertakes to preserve it indefinitely and to make it reasonably available to the public. We no longer employ a horological conservator, and our galleries could not accommodate the collection as a whole, as you understandably wish. The Committee felt that consigning it to storage would honour neither your generosity nor his achievement.

        Should you be willing, our curator would gladly approach two specialist institutions on your behalf. We would also welcome the opportunity to photograph the workshop ledgers, which offer a rare record of a trade that once flourished in this town. Neither step would place you under any obligation.

        The photographs and valuations you kindly lent us are returned herewith.

        Yours sincerely,

        The Director of Collections
