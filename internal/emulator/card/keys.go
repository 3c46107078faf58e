package card

import (
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

func (f *firmware) createKey(in ifc.CreateMkeyIn, out answer) error {
	const octword = 16
	context := in.MemoryKeyMkeyEntry()
	if err := f.checkNumber(kindDomain, context.Pd()); err != nil {
		return err
	}
	key, err := f.adapter.CreateKey(connectx.ParseKeyContext(context), int(context.TranslationsOctwordSize())*octword, in.KlmPasMtt())
	if err == nil {
		out.setNumber(key.Index())
	}
	return err
}

func (f *firmware) destroyKey(in header, _ answer) error {
	key := f.adapter.Key(in.number())
	if key == nil {
		return connectx.BadResource
	}
	key.Destroy()
	return nil
}
