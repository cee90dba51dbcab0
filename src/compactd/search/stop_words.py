"""Conversational stop words: thanks, agreement, polite requests and instructions to continue."""

import re

from compactd.search.terms import normalize_text

_WORDS = normalize_text(
    """ok okay k yes yeah yep yup no nope not sure thanks thank thx ty cheers great good nice cool perfect
    fine right correct exactly please pls go going ahead continue proceed carry keep next step again try
    sounds looks look lgtm hi hello hey bye hmm very much lot lots many got get alright oh wow haha lol
    awesome excellent amazing brilliant wonderful lovely job work works worked working well done now let
    lets makes make sense appreciate appreciated help helpful helped really see understood agree agreed
    like love one more too sorry wait stop morning night day nothing else anything everything need needed
    finish finished ready don change changes know think maybe would way thing things something else
    instead actually anyway yet out up tell remind remember said say earlier mentioned give show want
    wanted ja nein danke dank vielen schön sehr gut super bitte weiter mach mache machen genau passt klar
    alles das ist oui non merci beaucoup bien très parfait accord vas continuez continuer plaît bon ça
    marche est sí si gracias muchas vale bueno muy perfecto sigue continúa adelante por favor genial
    acuerdo listo sim não obrigado obrigada muito ótimo pode continuar perfeito valeu grazie mille bene va
    avanti vai continua pure perfetto bedankt je wel goed ga verder door prima tack takk tak mycket bra
    fortsätt fortsett kiitos paljon jatka dziękuję dzięki bardzo dobrze dalej kontynuuj děkuji díky
    pokračuj köszönöm mulțumesc teşekkürler teşekkür ederim tamam evet devam et çok terima kasih banyak
    lanjut lanjutkan oke baik cảm ơn bạn tiếp tục được asante sana salamat да нет спасибо большое хорошо
    отлично ладно давай дальше продолжай продолжайте пожалуйста понятно ок дякую добре далі ευχαριστώ πολύ
    ναι συνέχισε תודה רבה כן המשך شكرا جزيلا نعم حسنا تابع استمر ممنون مرسی धन्यवाद शुक्रिया बहुत ठीक है
    हाँ जारी रखें ধন্যবাদ"""
)
CONVERSATIONAL_STOP_WORDS = frozenset(_WORDS.split())

# Korean words are matched by prefix. In Japanese, hiragana runs are mostly grammatical.
UNSPACED_STOP_WORDS = re.compile(
    r"(?<![가-힣])(?:고마|고맙|감사|좋|알겠|알았|계속|진행|그래|그렇게|맞아|맞습|오케이|수고|부탁|정말"
    r"|다음|뭐|무엇|무슨|언제|어디|어떻|몇)[가-힣]*|해? ?(?:주세요|줘요?)|[합습]니다"
    r"|[\u3041-\u3096]+|有難|了解|承知|大丈夫|完璧|感謝|本当|オッケー|何"
    r"|(?<![\u3400-\u9fff])[願続進助次](?![\u3400-\u9fff])"
    r"|[谢謝]+你?|多[谢謝]|感[谢謝]|非常|[继繼][续續]|[没沒][问問][题題]|可以|明白|收到|辛苦|不[错錯]"
    r"|下一步|[很太]好|好的|[什怎][么麼]|我[们們]?|[请請吧了啊的是吗嗎呢哪几幾]"
    r"|ขอบคุณ|มาก|ครับ|ค่ะ|โอเค|ต่อ|เลย"
)
