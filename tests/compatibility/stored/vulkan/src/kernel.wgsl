// Always 0, which no driver can know. It keeps fast math from folding infinities and NaN away.
var<private> tl_zero: u32;

fn tl_opaque_float32(a: f32) -> f32 { return bitcast<f32>(bitcast<u32>(a) ^ tl_zero); }

/* Made for (X: float32 (n, 4), Y: float32 (n, 4), step: float32, tl_reports: int32 (4,)), a grid of (shr(int32(int32(n) + 7), 3),) by (32, 1, 1) threads and 0 bytes of scratch */
@group(0) @binding(0) var<storage, read> X: array<f32>;
@group(0) @binding(1) var<storage, read_write> Y: array<f32>;
@group(0) @binding(2) var<storage, read_write> vtl_reports_: array<atomic<i32>>;
struct tl_arguments_type {
    tl_first_block: vec3<i32>,
    tl_zero: u32,
    n: i32,
    step: f32,
}
@group(0) @binding(3) var<uniform> tl_arguments: tl_arguments_type;

@compute @workgroup_size(32, 1, 1)
fn shift(@builtin(workgroup_id) tl_block: vec3<u32>, @builtin(local_invocation_id) tl_thread: vec3<u32>) {
    tl_zero = tl_arguments.tl_zero;
    let n = tl_arguments.n;
    let step = tl_arguments.step;
    let b = i32(tl_block.x) + tl_arguments.tl_first_block.x;
    let tx = i32(tl_thread.x);
    /* report [1, "assertion", ["no step"], [], [], false] */
    {
        if (!(!(step == 0.0f))) {
            let earlier = atomicOr(&vtl_reports_[0], 1);
            if (earlier == 0) {
                atomicStore(&vtl_reports_[1], 1);
            }
        }
    }
    /* compute_Y */
    {
        if (n <= 134217728 && b * 8 <= n - 8) {
            if ((tx >> 1u) < 8) {
                var Y_part: array<f32, 2>;
                var X_part: array<f32, 2>;
                let source = b * 32 + (tx >> 1u) * 4 + (tx & 1) * 2;
                X_part[0] = X[source];
                X_part[1] = X[source + 1];
                Y_part[0] = X_part[0] + step;
                Y_part[1] = X_part[1] + step;
                let to = b * 32 + (tx >> 1u) * 4 + (tx & 1) * 2;
                Y[to] = Y_part[0];
                Y[to + 1] = Y_part[1];
            }
        } else {
            if ((tx >> 1u) < 8) {
                var Y_part: array<f32, 2>;
                var X_part: array<f32, 2>;
                if (b * 8 + (tx >> 1u) < n) {
                    let source = b * 32 + (tx >> 1u) * 4 + (tx & 1) * 2;
                    X_part[0] = X[source];
                    X_part[1] = X[source + 1];
                } else {
                    X_part[0] = tl_opaque_float32(0.0f);
                    X_part[1] = tl_opaque_float32(0.0f);
                }
                Y_part[0] = X_part[0] + step;
                Y_part[1] = X_part[1] + step;
                if (b * 8 + (tx >> 1u) < n) {
                    let to = b * 32 + (tx >> 1u) * 4 + (tx & 1) * 2;
                    Y[to] = Y_part[0];
                    Y[to + 1] = Y_part[1];
                }
            }
        }
    }
}
