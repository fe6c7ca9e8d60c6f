- messages:
    - role: user
      content: |-
        Seit es draußen kalt ist, sind unsere Schlafzimmerfenster jeden Morgen von innen nass. Wir heizen dort kaum und lassen tagsüber ein Fenster gekippt. Machen wir etwas falsch?
    - role: assistant
      content: |-
        Wahrscheinlich ist der Raum zu kühl und zugleich zu feucht. Im Schlaf geben Sie über Atem und Haut Wasser ab, das sich an der kältesten Fläche niederschlägt. Ein gekipptes Fenster tauscht nur wenig Luft aus, kühlt aber die Laibung ab, sodass dort leicht Schimmel entsteht.

        - Öffnen Sie die Fenster morgens und abends für etwa fünf Minuten ganz.
        - Halten Sie die Temperatur bei mindestens 17 Grad.
        - Rücken Sie große Möbel eine Handbreit von der Außenwand ab.

        Mit einem einfachen Hygrometer können Sie prüfen, ob die Luftfeuchtigkeit dauerhaft unter 60 Prozent bleibt.
    - role: user
      content: |-
        Könnte ich nicht einfach die Tür zum Wohnzimmer offen lassen? Da ist es ohnehin warm.
    - role: assistant
      content: |-
        Davon würde ich abraten. Die warme Luft bringt zusätzliche Feuchtigkeit mit, die an den kalten Wänden kondensiert. Drehen Sie lieber den Heizkörper im Schlafzimmer etwas auf, und sagen Sie der Hausverwaltung Bescheid, falls sich trotzdem dunkle Flecken zeigen.
- messages:
    - role: user
      content: |-
        我做的番茄炒蛋总是水汪汪的，鸡蛋还特别老，问题出在哪儿？
    - role: assistant
      content: |-
        多半是两样东西一起下锅，又炒得太久了。可以试试分开炒：

        1. 三个鸡蛋加少许盐和一勺清水，充分打散。
        2. 油热后倒入蛋液，刚凝固就盛出来，余温会让它继续变熟。
        3. 番茄切块，用中大火炒软，把多余的汤汁收一收。
        4. 鸡蛋回锅，翻几下就关火，最后撒上葱花。

        如果觉得偏酸，加半勺白糖就能让味道柔和不少。
    - role: user
      content: |-
        明白了。孩子不爱吃番茄皮，有没有省事的办法？
    - role: assistant
      content: |-
        在顶部划个十字，放进开水里烫半分钟，再过一遍凉水，皮就很容易撕下来了。挑选时尽量买颜色均匀、捏起来稍软的，不但好剥，香味也更浓。
- messages:
    - role: system
      content: |-
        Tu aides des lycéens à préparer leurs dissertations de philosophie. Guide leur réflexion sans rédiger le devoir à leur place.
    - role: user
      content: |-
        Mon sujet, c'est « Peut-on être libre en obéissant ? ». J'ai envie de répondre non, mais ça tient en trois lignes… Par où je commence ?
    - role: assistant
      content: |-
        Garde cette première réaction : elle fera un bon point de départ. Si être libre consiste à faire ce qui me plaît, tout ordre reçu semble me priver de quelque chose.

        Compare ensuite trois situations : un passant qui cède à un voleur, une patiente qui suit son ordonnance et un citoyen qui respecte une loi qu'il a votée. Obéissent-ils pour les mêmes raisons ? Le premier plie devant la force, la deuxième fait confiance à un savoir, le dernier se reconnaît dans la règle. Rousseau te sera utile pour ce troisième cas.

        Demande-toi enfin si celui qui ne résiste à aucune de ses envies est vraiment maître de lui-même.
    - role: user
      content: |-
        Donc en fait ça dépend de ce à quoi on obéit, et pourquoi ?
    - role: assistant
      content: |-
        Oui, et tu tiens presque ta problématique. Il reste une difficulté : comment savoir si mon consentement est réfléchi ou s'il vient seulement de l'habitude ? Essaie d'écrire une introduction qui fasse apparaître cette tension, puis nous la relirons ensemble.
- messages:
    - role: user
      content: |-
        Почему зимой у нас холодно, если в январе Земля ближе всего к Солнцу?
    - role: assistant
      content: |-
        Всё дело в наклоне земной оси. Зимой Северное полушарие отклонено от Солнца: лучи падают косо, поэтому та же энергия распределяется по большей площади. К тому же день короче, и поверхность не успевает прогреться. Расстояние же меняется за год лишь примерно на три процента. Кстати, в Австралии в это время разгар лета.
- messages:
    - role: user
      content: |-
        Cobro 1.600 euros al mes y nunca consigo ahorrar. Pago 650 de alquiler, unos 280 de comida, 120 de facturas y 50 de transporte. El resto no sé adónde se va. ¿Cómo me organizo?
    - role: assistant
      content: |-
        Tus gastos básicos suman 1.100 euros, así que hay 500 que ahora mismo no tienen un destino claro. Antes de recortar nada, revisa los movimientos de los últimos dos meses: suelen aparecer suscripciones olvidadas y muchas compras pequeñas.

        Después podrías repartirlos así:

        - **200 euros** para un fondo de emergencia, con una transferencia automática el día que cobras.
        - **80 euros** para gastos que no llegan todos los meses, como el dentista o los regalos.
        - **220 euros** para salir y darte algún capricho.

        En un año tendrías 2.400 euros de colchón, sin haber renunciado a tu vida social.
    - role: user
      content: |-
        Vale, pero también debo 600 de la tarjeta, al 21 % de interés. ¿Eso cambia algo?
    - role: assistant
      content: |-
        Sí, conviene que la pagues primero, porque te cuesta mucho más de lo que rinde una cuenta de ahorro. Si le dedicas esos 200 euros mensuales, la habrás liquidado en poco más de tres meses. Mientras tanto, desactiva el pago aplazado para que la deuda no siga creciendo.
- messages:
    - role: user
      content: |-
        来月、初めて温泉旅館に泊まります。お風呂で気をつけることを教えてください。
    - role: assistant
      content: |-
        基本のマナーは次の三つです。

        1. 湯船に入る前に、洗い場で体をきれいに洗いましょう。
        2. タオルはお湯につけず、長い髪はゴムでまとめます。
        3. 脱衣所に戻るときは、軽く体を拭いてください。

        また、スマートフォンの持ち込みはほとんどの施設で禁止されています。
    - role: user
      content: |-
        ありがとう！のぼせやすいんだけど、大丈夫かな？
    - role: assistant
      content: |-
        最初は五分ほどで上がり、休憩を挟むと安心です。入浴の前後には水を飲み、お酒の後は避けてください。少しでもめまいを感じたら、無理をせずゆっくりお湯から出て、涼しい場所で休みましょう。
- messages:
    - role: user
      content: |-
        Tenho 42 anos, passo o dia sentado e queria começar a correr. Ontem tentei e não aguentei nem cinco minutos. Dá pra chegar aos 5 km até o fim do semestre?
    - role: assistant
      content: |-
        Dá, sim. O mais provável é que você tenha saído rápido demais. No começo, o ritmo certo é aquele em que ainda se consegue conversar, mesmo que pareça pouco mais que uma caminhada.

        Treine três vezes por semana, em dias alternados. Depois de aquecer, corra um minuto e caminhe dois, repetindo a sequência sete vezes. Quando isso ficar confortável, aumente aos poucos o trecho de corrida. Muita gente completa a distância em cerca de três meses, e não há problema nenhum em repetir uma semana.

        Se você tem pressão alta, diabetes ou histórico de doença cardíaca, converse antes com um médico. Dor no peito ou tontura são motivos para parar e procurar atendimento.
    - role: user
      content: |-
        Legal! E preciso comprar um daqueles tênis caríssimos?
    - role: assistant
      content: |-
        Não precisa. Um modelo básico de corrida, confortável e com um dedo de folga na ponta, já resolve. Experimente no fim da tarde, quando os pés estão mais inchados, e leve as meias que pretende usar nos treinos.
- messages:
    - role: user
      content: |-
        أوراق شجرة الليمون في شرفتي بدأت تصفر، مع أنني أسقيها كل يوم. ما السبب؟
    - role: assistant
      content: |-
        السبب الأرجح هو كثرة الري، فالجذور تحتاج إلى الهواء كما تحتاج إلى الماء. انتظر حتى تجف الطبقة العليا من التربة قبل أن تسقيها، وتأكد من وجود فتحات للتصريف في أسفل الأصيص. ضعها في مكان تصله الشمس ست ساعات على الأقل. وإذا اصفرت الأوراق الجديدة وبقيت عروقها خضراء، فقد يدل ذلك على نقص الحديد، ويفيدها عندئذ سماد مخصص للحمضيات.
- messages:
    - role: system
      content: |-
        Sei un insegnante di musica paziente. Usa esempi pratici ed evita i tecnicismi inutili.
    - role: user
      content: |-
        Suono la chitarra da qualche mese, ma non ho ancora capito che differenza c'è tra un accordo maggiore e uno minore. Perché il secondo sembra più triste?
    - role: assistant
      content: |-
        Cambia una sola nota, quella che chiamiamo terza. L'accordo di la maggiore è formato da la, do diesis e mi; se abbassi il do diesis di un semitono, cioè di un tasto, ottieni la minore. Prova ad alternarli lentamente e ascolta la seconda corda: è lì che succede tutto.

        Quanto alla tristezza, dipende in buona parte dalla musica con cui siamo cresciuti. Contano molto anche il ritmo e la velocità, tant'è vero che parecchie tarantelle sono in minore e fanno comunque venire voglia di ballare.
    - role: user
      content: |-
        Ah, ecco! Però quando passo da un accordo all'altro mi blocco sempre. Hai un esercizio?
    - role: assistant
      content: |-
        Comincia da la minore e do maggiore: indice e medio restano fermi, si sposta soltanto l'anulare. Metti il metronomo a sessanta e cambia ogni quattro battiti, senza mai fermare la mano destra. Bastano cinque minuti al giorno; accelera solo quando il passaggio ti riesce pulito dieci volte di seguito.
- messages:
    - role: user
      content: |-
        유기묘를 입양했는데 이틀째 소파 밑에서 안 나와요. 억지로라도 꺼내야 할까요?
    - role: assistant
      content: |-
        그대로 두시는 편이 좋습니다. 낯선 환경에서 숨는 것은 자연스러운 행동이고, 적응하는 데 몇 주가 걸리기도 해요. 사료와 물은 가까이에, 화장실은 조금 떨어진 곳에 놓아 주세요. 눈을 빤히 쳐다보지 말고 먼저 다가올 때까지 기다리면 됩니다.
    - role: user
      content: |-
        밤에는 몰래 나와서 밥을 먹는 것 같더라고요.
    - role: assistant
      content: |-
        좋은 신호네요! 매일 같은 시간에 밥을 주면 더 빨리 안심할 거예요. 다만 하루 넘게 아무것도 먹지 않거나 소변을 보지 못하면 바로 동물병원에 연락하세요.
- messages:
    - role: user
      content: |-
        Mam na laptopie zdjęcia rodzinne z piętnastu lat i właśnie do mnie dotarło, że nigdzie indziej ich nie ma. Jak je porządnie zabezpieczyć? Nie znam się za bardzo na komputerach.
    - role: assistant
      content: |-
        Najlepiej mieć trzy kopie, z których jedna znajduje się poza domem. Pierwszą już masz na laptopie. Drugą zrób jeszcze dziś na dysku zewnętrznym, a po skopiowaniu otwórz kilka przypadkowych plików, żeby sprawdzić, czy działają. Trzecią możesz trzymać w chmurze albo na kolejnym dysku u kogoś z rodziny.

        Pamiętaj, że synchronizacja to nie to samo co kopia zapasowa: jeśli przez pomyłkę usuniesz folder, może on zniknąć ze wszystkich urządzeń naraz. Dlatego dysk warto odłączać, gdy nie jest używany.
    - role: user
      content: |-
        A zwykły pendrive nie wystarczy? Kilka leży u mnie w szufladzie.
    - role: assistant
      content: |-
        Na początek lepszy taki nośnik niż żaden, ale nie powierzaj mu jedynej kopii. Łatwo go zgubić, a tanie modele psują się bez ostrzeżenia. Ustaw też w telefonie przypomnienie, by raz w miesiącu dograć nowe zdjęcia.
- messages:
    - role: user
      content: |-
        मेरी बेटी को समझ नहीं आता कि एक चौथाई आधे से छोटा क्यों होता है। उसे कैसे समझाऊँ?
    - role: assistant
      content: |-
        दो बराबर रोटियाँ लीजिए। पहली के दो और दूसरी के चार बराबर टुकड़े कीजिए। अब दोनों में से एक-एक टुकड़ा देकर पूछिए कि कौन सा बड़ा है। वह खुद देखेगी कि जितने ज़्यादा लोगों में रोटी बँटती है, हर हिस्सा उतना ही छोटा हो जाता है। इसके बाद यही बात कागज़ पर चित्र बनाकर दोहराइए।
