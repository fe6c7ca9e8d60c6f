- messages:
    - role: user
      content: |-
        Ma pâte à tarte rétrécit toujours à la cuisson. Qu'est-ce que je fais de travers ?
    - role: assistant
      content: |-
        Vous la travaillez sans doute un peu trop. Au contact de l'eau, les protéines de la farine forment un réseau élastique, le gluten, qui se renforce à mesure que l'on pétrit. Une fois au four, il se rétracte et entraîne les bords avec lui.

        Commencez par frotter le beurre froid et la farine du bout des doigts, jusqu'à obtenir une sorte de sable grossier. Ajoutez juste assez d'eau pour rassembler le tout, puis arrêtez-vous, même si la boule n'est pas parfaitement lisse. Laissez-la ensuite reposer une bonne heure au réfrigérateur.

        Au moment de garnir le moule, ne tirez surtout pas sur la pâte : soulevez-la et faites-la descendre doucement dans les angles. Piquez le fond, remettez au frais une demi-heure et ne coupez l'excédent qu'à la dernière minute. Enfin, pour une cuisson à blanc, couvrez de papier sulfurisé et versez des haricots secs jusqu'en haut, afin qu'ils soutiennent les parois. Comptez une vingtaine de minutes dans un four préchauffé à 180 °C.

        Et si elle s'affaisse malgré tout, servez-la avec de la crème en annonçant une tarte rustique : personne ne s'en plaindra.
- messages:
    - role: user
      content: |-
        我刚开始学书法，应该先练哪种字体？每天只有半小时够吗？
    - role: assistant
      content: |-
        半小时完全够用，关键在于坚持。初学者一般从楷书或隶书入手：楷书法度严谨，便于掌握基本笔画；隶书的用笔变化相对少一些，比较容易建立信心。挑一本自己真正喜欢的字帖，至少练上半年，不要频繁更换。

        工具不必讲究，一支中号兼毫笔、一瓶墨汁和一叠毛边纸就可以了。每天先花五分钟画横线和竖线，让手腕放松下来，再用二十分钟临写三四个字。下笔之前要仔细观察，看清每一笔从哪里开始、在哪里收住，笔画之间留了多少空白。最后五分钟把自己的字和原帖放在一起比较，找出最明显的一处差别，第二天专门改正。

        写完记得用清水把笔洗净，挂起来晾干。另外，不妨每周留下一张习作并注明日期。进步往往很慢，当时察觉不到，过几个月再翻出来看，你就会发现线条已经稳多了。
- messages:
    - role: system
      content: |-
        Du berätst Kundinnen und Kunden einer Fahrradwerkstatt und erklärst Technik verständlich.
    - role: user
      content: |-
        Seit ich eine neue Kette montiert habe, rutscht sie bergauf ständig durch. Habe ich etwas falsch gemacht?
    - role: assistant
      content: |-
        Wahrscheinlich nicht. Eine Kette wird im Laufe der Zeit länger, weil sich ihre Gelenke abnutzen, und schleift dabei die Zähne der Ritzel ab. Solange beide gemeinsam altern, fällt das kaum auf. Die neue Kette findet in den verschlissenen Zähnen jedoch keinen sicheren Halt mehr und springt über, sobald du kräftig in die Pedale trittst.

        Achte einmal darauf, wann es passiert. Sind nur deine zwei oder drei Lieblingsgänge betroffen, muss vermutlich die Kassette ersetzt werden. Knackt es dagegen in jedem Gang in regelmäßigen Abständen, spricht das für ein steifes Glied. Du erkennst es, wenn du die Kurbel langsam rückwärts drehst und dabei das Schaltwerk beobachtest: An der betreffenden Stelle zuckt es kurz nach vorn.

        Bis die Ursache behoben ist, solltest du nicht im Stehen fahren, denn ein plötzlicher Tritt ins Leere kann zu einem Sturz führen. Künftig lohnt es sich, den Verschleiß etwa alle tausend Kilometer mit einer Kettenlehre zu prüfen. Wer rechtzeitig wechselt, kommt mit einer Kassette oft zwei bis drei Ketten lang aus.
- messages:
    - role: user
      content: |-
        Почему в сильный мороз снег скрипит под ногами, а в оттепель нет?
    - role: assistant
      content: |-
        Снег состоит из множества ледяных кристаллов. На морозе они твёрдые и хрупкие, поэтому под тяжестью человека ломаются и трутся друг о друга. Тысячи едва слышных щелчков сливаются в знакомый нам скрип.

        Когда температура приближается к нулю, кристаллы покрываются плёнкой воды. Она действует как смазка, и снег сминается почти беззвучно. Зато именно в такую погоду из него лучше всего лепить снежки.
- messages:
    - role: user
      content: |-
        Quiero ver una lluvia de estrellas con mis hijos este verano. ¿Hace falta telescopio? ¿Cómo lo organizo?
    - role: assistant
      content: |-
        No hace falta; de hecho, sería un estorbo, porque los meteoros cruzan el cielo en un instante y conviene abarcar con la vista todo lo posible. Si vivís en el hemisferio norte, la mejor ocasión son las perseidas, que alcanzan su máximo hacia el 12 de agosto. Consulta antes la fase de la luna: cuando está llena, su resplandor oculta las más débiles.

        Busca un lugar despejado, lejos de las farolas, y procura llegar antes del anochecer para reconocer el terreno. Llevad esterillas, algo de abrigo y una linterna de luz roja. Los ojos tardan unos veinte minutos en acostumbrarse a la oscuridad, así que los móviles estarán mejor guardados en la mochila. Suelen verse más de madrugada, aunque con niños pequeños bastará con aguantar hasta la medianoche.

        Mientras esperáis, puedes contarles que esos destellos los producen granos de polvo que un cometa dejó atrás hace siglos y que se desintegran a unos cien kilómetros de altura. Avísales también de que habrá ratos en los que no pase nada. Un termo de chocolate y un concurso para inventar constelaciones ayudan mucho. ¡Ojalá no haya nubes!
- messages:
    - role: user
      content: |-
        初めて銭湯に行きます。気をつけることを教えてください。
    - role: assistant
      content: |-
        まず入口で靴を脱いで下駄箱に入れ、受付で料金を払います。現金しか使えない店もあるので、小銭を用意しておくと安心です。タオルや石けんは、持っていなければその場で買えることがほとんどです。

        浴室に入ったら、湯船につかる前に体を洗いましょう。シャワーは座って使い、隣の人にお湯がかからないように気をつけてください。タオルは湯船に入れず、長い髪はゴムでまとめます。昔ながらの銭湯はお湯が熱めなので、無理をせず、のぼせる前に上がるのが大切です。

        脱衣所へ戻るときは、床をぬらさないよう軽く体を拭きます。分からないことがあれば、お店の人に気軽に尋ねてみてください。湯上がりに飲む冷たいコーヒー牛乳も、楽しみの一つですよ。
