//go:build linux

package interop

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
)

var tsharkStrategies = []frwr.Strategy{frwr.PerCall, frwr.Windows}

// tshark is slow in the guest, so this test starts a guest of its own for the
// capture, and decodes on the host.
func TestTsharkDecodesEachForm(t *testing.T) {
	if guest.Inside() {
		tsharkCapture(t)
		return
	}
	if device := os.Getenv("VERBENA_DEVICE"); !slices.Contains([]string{"", "guest", "guest:rxe"}, strings.ToLower(device)) {
		t.Skipf("runs only with a guest that has rxe, and VERBENA_DEVICE is %s", device)
	}
	dir := t.TempDir()
	machine, err := guest.Prepare(t.Context(), guest.Settings(), os.Stderr)
	if err != nil {
		rdmatest.Guest(t) // skips or fails, as for any test that can have no guest
		t.Fatal(err)
	}
	var output bytes.Buffer
	job := guest.Job{Args: []string{"-test.run=^" + t.Name() + "$", "-test.timeout=3m"}, Shared: dir, Stdout: &output, Stderr: &output}
	if status, err := machine.Run(t.Context(), job); err != nil || status != 0 {
		t.Fatalf("the capture failed: %v\n%s", err, &output)
	}
	for _, strategy := range tsharkStrategies {
		t.Run(strategy.String(), func(t *testing.T) {
			frames := tsharkDecode(t, tsharkCapturePath(dir, strategy))
			for _, c := range tsharkCalls {
				n := min(len(c.frames), len(frames))
				c.compare(t, frames[:n], strategy)
				frames = frames[n:]
			}
			for _, f := range frames {
				t.Errorf("a frame belongs to no call: %v", f)
			}
		})
	}
	t.Run("control", func(t *testing.T) {
		procedures := map[string]bool{}
		for _, f := range tsharkDecode(t, filepath.Join(dir, tsharkControlCapture)) {
			if f.get("rpc.program") == strconv.Itoa(0x3f565242) {
				procedures[f.get("rpc.procedure")] = true
			}
		}
		if got := slices.Sorted(maps.Keys(procedures)); !slices.Equal(got, []string{"1", "2", "3", "4"}) {
			t.Errorf("tshark saw the control procedures %q", got)
		}
	})
}

// tsharkFrame holds the values of each field that a frame has.
type tsharkFrame map[string][]string

// tsharkDecode returns the frames with a transport header or an RPC message. No
// other may draw a remark.
func tsharkDecode(t *testing.T, path string) (frames []tsharkFrame) {
	args := []string{"-n", "-r", path, "-o", "rpc.dissect_unknown_programs:TRUE", "-Y", "rpcordma || rpc || _ws.expert || _ws.malformed", "-T", "json"}
	for field := range strings.FieldsSeq(`frame.number ip.src infiniband.ieth _ws.expert _ws.malformed data.data
		rpcordma.xid rpcordma.version rpcordma.flow_control rpcordma.msg_type rpcordma.errcode rpcordma.reads_count rpcordma.writes_count
		rpcordma.reply_count rpcordma.position rpcordma.rdma_handle rpcordma.rdma_length rpc.xid rpc.program rpc.procedure rpc.msgtyp rpc.state_accept`) {
		args = append(args, "-e", field)
	}
	var complaints bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "tshark", args...)
	// A user's own preferences could turn a dissector off.
	cmd.Env, cmd.Stderr = append(os.Environ(), "WIRESHARK_CONFIG_DIR="+t.TempDir()), &complaints
	output, err := cmd.Output()
	var packets []struct {
		Source struct{ Layers tsharkFrame } `json:"_source"`
	}
	if err = errors.Join(err, json.Unmarshal(output, &packets)); err != nil {
		t.Fatalf("tshark: %v\n%s", err, &complaints)
	}
	for _, packet := range packets {
		f := packet.Source.Layers
		if f["_ws.expert"] != nil || f["_ws.malformed"] != nil {
			t.Errorf("tshark finds fault with frame %s: %q %q", f.get("frame.number"), f["_ws.expert"], f["_ws.malformed"])
		}
		frames = append(frames, f)
	}
	return frames
}

func (f tsharkFrame) get(field string) string {
	return strings.Join(slices.Compact(slices.Clone(f[field])), ",")
}

// String tells what tshark saw, in the words of tsharkCall.frames.
func (f tsharkFrame) String() string {
	words := []string{"server:"}
	if f.get("ip.src") == guest.Pair[0].Addr.String() {
		words[0] = "client:"
	}
	name := func(field string, names map[string]string) {
		if value := f.get(field); names[value] != "" {
			words = append(words, names[value])
		} else if value != "" && value != "0" {
			words = append(words, field+"="+value)
		}
	}
	name("rpcordma.msg_type", map[string]string{"0": "RDMA_MSG", "1": "RDMA_NOMSG", "4": "RDMA_ERROR"})
	name("rpcordma.errcode", map[string]string{"2": "ERR_CHUNK"})
	length := f.get("rpcordma.rdma_length")
	name("rpcordma.reads_count", map[string]string{"1": fmt.Sprintf("Read(%s at %s)", length, f.get("rpcordma.position"))})
	name("rpcordma.writes_count", map[string]string{"1": fmt.Sprintf("Write(%s)", length)})
	name("rpcordma.reply_count", map[string]string{"1": fmt.Sprintf("Reply(%s)", length)})
	name("rpc.msgtyp", map[string]string{"0": "call", "1": "reply"})
	name("rpc.state_accept", nil)
	return strings.Join(words, " ")
}

func (c tsharkCall) compare(t *testing.T, frames []tsharkFrame, strategy frwr.Strategy) {
	var seen []string
	for _, f := range frames {
		seen = append(seen, f.String())
		if f["rpcordma.xid"] != nil && (f.get("rpcordma.version") != "1" || f.get("rpcordma.flow_control") == "0") {
			t.Errorf("%s: %v has version %s and %s credits", c.name, f, f.get("rpcordma.version"), f.get("rpcordma.flow_control"))
		}
	}
	if !slices.Equal(seen, c.frames) {
		t.Errorf("%s: tshark saw %q, want %q", c.name, seen, c.frames)
		return
	}
	call, reply := frames[0], frames[len(frames)-1]
	if call.get("rpcordma.xid") != reply.get("rpcordma.xid") {
		t.Errorf("%s: XID %s was answered by %s", c.name, call.get("rpcordma.xid"), reply.get("rpcordma.xid"))
	}
	// Only a Send With Invalidate has this header.
	var key string
	if strategy == frwr.Windows {
		key = strings.TrimPrefix(call.get("rpcordma.rdma_handle"), "0x")
	}
	if got := reply.get("infiniband.ieth"); got != key {
		t.Errorf("%s: the reply invalidates key %q, want %q", c.name, got, key)
	}
	c.compareBody(t, frames, "0", c.plainArg, c.bulkArg)
	// Only a program's own dissector can tell where a Write chunk belongs.
	if reply.get("rpcordma.writes_count") == "0" {
		c.compareBody(t, frames, "1", c.plainResult, c.bulkResult)
	}
}

// compareBody checks the message that tshark put together from the chunks.
func (c tsharkCall) compareBody(t *testing.T, frames []tsharkFrame, direction string, plain, bulk int) {
	var e oncrpc.Encoder
	tsharkEncode(&e, plain, bulk)
	want := hex.EncodeToString(e.AppendTo(nil))
	if !slices.ContainsFunc(frames, func(f tsharkFrame) bool {
		return f.get("rpc.xid") == frames[0].get("rpcordma.xid") && f.get("rpc.msgtyp") == direction && strings.ReplaceAll(f.get("data.data"), ":", "") == want
	}) {
		t.Errorf("%s: no message of direction %s has its XID and the %d bytes that were sent", c.name, direction, len(want)/2)
	}
}
